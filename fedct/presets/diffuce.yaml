# docs/diffuce.md explains each setting.

# The authors' design on Stable Diffusion 1.5, with our correction of the input. It needs a large GPU.
paper:
  model:
    backbone: stable-diffusion-v1-5/stable-diffusion-v1-5
    image_px: 512
    image_unit_hu: 2048
    rank: 4
    sampling_steps: 8
    control_scales: [0.1, 0.05, 0.2]
    guidance_weight: 6.5
    guidance_on: prompt
    shading_width: 64
    detail_width: 48
  training:
    steps: 20000
    round_steps: 250
    batch_size: 4
    patch_px: 128
    learning_rate: 0.0001
    average_steps: 500
    stages:
      denoiser: {share: 2}
      guidance: {share: 1, learning_rate: 0.00001}
      bridge: {share: 2}
      decoder: {share: 1}
      correction: {share: 4, learning_rate: 0.001}

compact:
  model: {}
  training:
    steps: 5000
    round_steps: 50
    batch_size: 4
    patch_px: 64
    learning_rate: 0.002
    average_steps: 100
    stages: &stages
      autoencoder: {share: 4, learning_rate: 0.005}
      prior: {share: 2}
      denoiser: {share: 1, learning_rate: 0.005}
      guidance: {share: 1}
      bridge: {share: 4, learning_rate: 0.01}
      decoder: {share: 1, learning_rate: 0.01}
      correction: {share: 37}

tiny:
  model:
    width: 4
    image_px: 16
    rank: 2
    shading_width: 12
    detail_width: 8
  training:
    steps: 200
    round_steps: 10
    batch_size: 4
    patch_px: 24
    learning_rate: 0.006
    average_steps: 5
    stages: *stages
