"""The paper's losses for the latent path. Each gives one number per slice."""

import torch
import torch.nn.functional as F
from torch import Tensor

from fedct.core.methods.diffuce.latent_path import LatentPath

_TEMPERATURE = 0.1
_DROPOUT = 0.1  # of prompts and of constraints, for classifier-free guidance
_KL_WEIGHT = 1e-4


def each(values: Tensor) -> Tensor:
    return values.flatten(1).mean(1)


def autoencoder_loss(path: LatentPath, image: Tensor, rng: torch.Generator) -> Tensor:
    vae = path.backbone.vae
    posterior = vae.encode(path.in_colour(image)).latent_dist
    mean, log_variance = posterior.mean.float(), posterior.logvar.float() - 6  # it starts almost certain
    decoded = path.plainly_decoded(mean + (log_variance / 2).exp() * _noise(mean, rng), vae)
    divergence = each(mean.square() + log_variance.exp() - 1 - log_variance) / 2
    # The noise schedule expects latents of unit size.
    return each((decoded - image).abs()) + _KL_WEIGHT * divergence + 0.01 * each(mean.square()).log().square()


def diffusion_loss(
    path: LatentPath, image: Tensor, constraints: Tensor | None, rng: torch.Generator
) -> Tensor:
    """Eq. 9, over the time steps that sampling can visit. Each ControlNet learns alone, as in the paper."""
    with torch.no_grad():
        latent = path.encode(image)
    t, noise = _times(path, latent, rng), _noise(latent, rng)
    target = noise
    if path.backbone.schedule.get("prediction_type") == "v_prediction":
        target = path.noised(noise, -latent, t)
    kept = torch.rand(2, len(image), generator=rng, device=rng.device) >= _DROPOUT
    noised, prompts = path.noised(latent, noise, t), path.backbone.prompts[kept[0].long()]
    if constraints is None:
        return each((path.predict(noised, t, prompts, {}) - target).square())
    parts = (constraints * kept[1].view(-1, 1, 1, 1)).chunk(len(path.guides), dim=1)
    outputs = [path.predict(noised, t, prompts, {index: (part, 1.0)}) for index, part in enumerate(parts)]
    return each((torch.stack(outputs, 1) - target[:, None]).square())


def bridge_loss(path: LatentPath, bridged: Tensor, target: Tensor, rng: torch.Generator) -> Tensor:
    """Both latents get the same noise, which hides their fine differences first."""
    t, noise = _times(path, target, rng), _noise(target, rng)
    bridged, target = path.noised(bridged, noise, t), path.noised(target, noise, t)
    return each((bridged - target).square()) + alignment_loss(bridged, target)


def alignment_loss(cbct: Tensor, ct: Tensor) -> Tensor:
    """Eqs. 11 to 13, repaired: the rows of the CBCT's latent must relate to the CT's as those do to each other.

    The published loss is not least where the latents are equal, so it pushes them apart. This one is zero there.
    """
    with torch.autocast(ct.device.type, enabled=False):
        p, q = (F.normalize(z - z.mean((2, 3), keepdim=True), dim=3) for z in (cbct, ct))
        target, cross = (q @ q.mT / _TEMPERATURE).log_softmax(3), p @ q.mT / _TEMPERATURE
        both = (cross.log_softmax(3) + cross.mT.log_softmax(3)) / 2
        return each((target.exp() * (target - both)).sum(3))


def dual_scope_loss(path: LatentPath, decoded: Tensor, image: Tensor, constraints: Tensor) -> Tensor:
    """The Adaptive DualScope Loss (eqs. 16 to 18), anchored on the L1 error, to which its terms are scaled."""
    settings, error = path.settings, decoded - image
    anchor = each(error.abs())

    def scaled(term: Tensor) -> Tensor:
        return term * (anchor / term.clamp(min=1e-8)).clamp(max=100).detach()

    loss = anchor + settings.region_weight * sum(
        scaled(each((error * mask).square())) for mask in constraints[:, :2].split(1, 1)
    )
    if settings.perceptual_weight:
        distances = [
            each((a - b).square())
            for a, b in zip(_features(path, decoded), _features(path, image), strict=True)
        ]
        loss = loss + settings.perceptual_weight * scaled(torch.stack(distances).mean(0))
    if settings.adversarial_weight:
        loss = loss + settings.adversarial_weight * F.softplus(-_verdict(path, decoded))
    return loss


def critic_loss(path: LatentPath, decoded: Tensor, image: Tensor) -> Tensor:
    return F.softplus(-_verdict(path, image)) + F.softplus(_verdict(path, decoded))


def _verdict(path: LatentPath, image: Tensor) -> Tensor:
    """The discriminator's logit. As the authors', it is the encoder with an adapter of its own."""
    return each(path.encode(image, path.critic))


def _features(path: LatentPath, image: Tensor) -> list[Tensor]:
    """The frozen encoder serves as eq. 17's network, so that training needs no download."""
    encoder = path.backbone.vae.encoder
    features = [encoder.conv_in(path.in_colour(image))]
    for block in encoder.down_blocks:
        features.append(block(features[-1]))
    return [one.float() for one in features[1:]]


def _noise(like: Tensor, rng: torch.Generator) -> Tensor:
    return torch.randn(like.shape, generator=rng, device=rng.device)


def _times(path: LatentPath, like: Tensor, rng: torch.Generator) -> Tensor:
    return torch.randint(3 * path.settings.start_step // 2, (len(like),), generator=rng, device=rng.device)
