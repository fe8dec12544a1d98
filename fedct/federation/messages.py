"""Everything that passes between a site and the coordinator.

Nothing leaves a site but the records under "From a site to the coordinator", and the one array of weights that goes
with a `Reply` or an `Offer`. None has a field for free text, so a path, a DICOM tag or an exception has no way out.
"""

from enum import StrEnum
from typing import Annotated, Any, Literal

from pydantic import Field

from fedct.federation.records import Fields, Record, Version

PROTOCOL = 2  # both sides must speak the same

GREET_PATH = "/v1/fedct/greet"
ENROL_PATH = "/v1/fedct/enrol"
REPORT_PATH = "/v1/fedct/report"
COMPARISON_PATH = "/v1/fedct/comparison"
ENQUIRY_PATH = "/v1/fedct/enquiry"
OFFER_PATH = "/v1/fedct/offer"
KEY_HEADER = "fedct-key"
SIGNATURE_HEADER = "fedct-signature"
PROTOCOL_HEADER = "fedct-protocol"
TIME_HEADER = "fedct-time"  # the coordinator's clock, in seconds since 1970

Count = Annotated[int, Field(ge=1, le=10**9)]
Figure = Annotated[float, Field(ge=-1e9, le=1e9)]
_Demand = Annotated[float, Field(ge=1e-3, le=1e4)]
Hex = Annotated[str, Field(pattern=r"^[0-9a-f]{1,64}$")]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]{1,63}$")]


# From a site to the coordinator


class Quality(Fields):
    """Means over held-out patients."""

    psnr: Figure
    ssim: Figure
    rmse: Figure


class HeldOutScores(Fields):
    patients: Count
    window_hu: tuple[Figure, Figure]
    input: Quality
    restored: Quality
    calibrated: Quality | None = None


class Failure(StrEnum):
    """All that the coordinator learns of an error. The detail stays in the site's own log."""

    DECLINED = "declined"  # the site's own settings forbid the task
    UNUSABLE_TASK = "unusable_task"
    OUT_OF_MEMORY = "out_of_memory"
    FAILED = "failed"
    BUDGET_SPENT = "budget_spent"  # it trains no more, but stays for the final models


class Greeting(Record):
    """Opens each connection, and is all that `client join --check` sends."""

    site: Name
    token: Hex | None = None  # in place of a key that is not yet enrolled; it is not spent
    methods: tuple[Name, ...] | None = Field(
        default=None, max_length=32
    )  # those that it is about to take part in
    private: bool = False  # whether it trains with differential privacy, and so needs a trained base
    evaluate_only: bool = False  # it wants the final models, and no rounds


class Enrolment(Record):
    """Sent once, signed by the new key that the coordinator is to accept from then on."""

    site: Name  # as the invitation has it
    token: Hex


class Privacy(Fields):
    """What a site has spent with an update. It follows from its settings and its rounds, not from its data."""

    epsilon: Figure  # by its cohort, in all
    study_epsilon: Figure
    delta: Figure
    unit: Literal["patient"]


class Update(Fields):
    """Describes the array that comes with it: the trained weights minus those that the task carried."""

    study: Hex
    round: Count
    layout_sha256: Hex  # of the tensors' names and shapes
    training_slices: (
        Count | None
    )  # the site's share in the mean, unless it withholds that; under privacy, a set number
    privacy: Privacy | None = None


class Reply(Record):
    """The answer to a task."""

    version: Version = 2
    update: Update | None = None
    scores: HeldOutScores | None = None  # of the weights that the task carried
    failure: Failure | None = None


class Report(Record):
    """The scores of a final model after calibration."""

    model_id: Hex
    scores: HeldOutScores


Role = Literal["input", "alone", "federated", "personalised", "calibrated"]
Baseline = Literal["input", "alone", "federated"]


class Compared(Quality):
    margins_db: dict[Baseline, Figure]
    """Half the 95% interval of the paired difference in PSNR from each. One patient gives none."""


class Comparison(Record):
    """How the models fare on the same held-out patients of one site."""

    model_id: Hex  # of the study's final model
    patients: Count
    window_hu: tuple[Figure, Figure]
    scores: dict[Role, Compared]
    visitors: dict[Name, Compared]  # other sites' own models


class Offer(Record):
    """A site's own model, for the other sites to score. Without weights after it, the site has none to offer."""

    model_id: Hex | None  # of the study's final model; None withdraws all that the site has offered
    privacy: Privacy | None = None


class Enquiry(Record):
    """Asks for the `Offers` or for weights: those that a site has offered, or those that the study began with."""

    model_id: Hex
    site: Name | None = None
    initial: bool = False


# From the coordinator to a site


class Offers(Record):
    models: dict[Name, Hex]  # the id of each site's own model
    trainers: tuple[Name, ...]  # who may offer one
    awaited: tuple[Name, ...]  # those of them who have yet to say whether they do
    max_epsilon: _Demand | None


class Welcome(Record):
    """The answer to a greeting."""

    authority: str  # its certificate, which may have been renewed
    recipes: dict[str, dict[str, Any]]  # by method; first those that have yet to train, in their order
    study: Hex
    rounds: dict[str, tuple[Count, Count]]  # by method, its first and last
    max_epsilon: _Demand | None  # for this study, if it demands privacy


class Training(Fields):
    stage: str
    first_step: Annotated[int, Field(ge=0)]  # in the stage's learning-rate schedule
    stage_steps: Count  # the length of that schedule
    carried: tuple[str, ...] | None  # the stages whose weights come with the task; None for the whole model
    base_sha256: Hex  # of the weights that this stage leaves frozen
    proximal_weight: Annotated[float, Field(ge=0)]
    seed: int
    round: Count  # of the whole study
    rounds: Count
    update_bits: Literal[16, 32]


class Delivery(Fields):
    provenance: dict[str, Any]
    methods: tuple[str, ...]  # all that the study will deliver


class Task(Record):
    """Comes with the model's weights. The site's own settings decide whether it is done."""

    version: Version = 2
    study: Hex
    recipe: dict[str, Any]
    score: bool
    work: Training | Delivery


RefusalCode = Literal[
    "unknown_invitation",
    "expired_invitation",
    "key_in_use",
    "unknown_site",
    "unknown_model",
    "unknown_offer",
    "not_private",
    "not_a_trainer",
    "malformed",
    "newer_version",
    "older_version",
]


class Refusal(Exception):
    """The coordinator declines a request. The site words the code for its user."""

    def __init__(self, code: RefusalCode) -> None:
        super().__init__(code)
        self.code = code
