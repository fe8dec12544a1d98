"""What every job draws on: sizes, inputs and models, and slow results that are kept between runs."""

import hashlib
import json
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

from timing.runs import Runner


@dataclass(frozen=True)
class Sizes:
    side_px: int = 512
    slices: int = 300  # of a large series
    memory_slices: tuple[int, ...] = (300, 3000)
    exported_patients: int = 100  # with 200 files each
    width: int | None = None  # of the `paper` networks, in place of their own
    paper_steps: int = 400
    schedules: tuple[int, ...] = (50, 70, 100, 140, 200, 300, 400, 600, 900, 1400)  # training steps to try
    patience: float = 25  # the authors' training is stopped at this multiple of our time
    timed_steps: int = 30  # of the authors' training
    train_steps: int = 150
    patch_px: int = 256  # of the authors' calibration
    crop_px: int = 128
    adam_steps: int = 3000
    qa_repeats: tuple[int, ...] = (6, 20)
    rounds: int = 3
    model_mb: float = 20
    starts: int = 3


FULL = Sizes()
QUICK = Sizes(
    side_px=128, slices=6, memory_slices=(6,), exported_patients=1, width=4, paper_steps=10, schedules=(4, 8),
    patience=1, timed_steps=2, train_steps=2, patch_px=32, crop_px=32, adam_steps=20, qa_repeats=(6,),
    rounds=1, model_mb=0.1, starts=1,
)  # fmt: skip


class Bench(Runner):
    def __init__(self, options, sizes, work, scratch):
        super().__init__(scratch)
        self.sizes, self.starter, self.patience = sizes, options.starter, options.patience or sizes.patience
        self._options, self._work = options, work
        self.warm = {"FEDCT_HOME": str(work / "home")}  # an environment in which prepared slices last

    def sites(self):
        return self._options.sites or self._made("generated_sites", self.sizes.side_px)

    def pairs(self):
        return self._options.pairs or self._made("generated_pairs", self.sizes.side_px)

    def pair(self):
        """The first patient's low-dose and normal-dose file of one slice."""
        patient = min(path for path in self.pairs().iterdir() if path.is_dir())
        return [min((patient / dose).iterdir()) for dose in ("quarter", "full")]

    def series(self, slices=None):
        """A folder with `full` and `quarter` in it."""
        return self._made("series", self.sites(), slices or self.sizes.slices)

    def copies(self, slices):
        """A series of one real low-dose slice, so that any length gives the result of that slice alone."""
        return self._made("copies", self.pair()[0], slices)

    def export(self):
        """Many patients' files, as from an archive."""
        return self._made("export", self.sites(), self.sizes.exported_patients)

    def paper(self):
        sizes = self.sizes
        return self._options.paper or self._made("paper", self.sites(), sizes.width, sizes.paper_steps)

    def untrained(self, method, preset):
        """Time and memory do not depend on the weights."""
        return self._made("untrained", method, preset, self.sizes.width)

    def kept(self, target, *arguments):
        """What a slow function finds. It is worked out once for these arguments, so it must be no timing."""
        path = self._place(target.split(":")[1], arguments).with_suffix(".json")
        if not path.exists():
            print(f"Working out {path.name}", file=sys.stderr, flush=True)
            path.write_text(json.dumps(self.call(target, *arguments, env=self.warm).found, indent=2))
        return json.loads(path.read_text())

    def _made(self, name, *arguments):
        path = self._place(name, arguments)
        if not path.exists():
            run = self.call(f"timing.sides.inputs:{name}", Path("made"), *arguments, env=self.warm)
            shutil.move(run.folder / "made", path)
        return path

    def _place(self, name, arguments):
        """A file counts by its content, so that another model gets results of its own."""
        facts = [one.read_bytes() if isinstance(one, Path) and one.is_file() else one for one in arguments]
        (folder := self._work / "kept").mkdir(exist_ok=True)
        return folder / f"{name}-{hashlib.sha256(repr(facts).encode()).hexdigest()[:8]}"
