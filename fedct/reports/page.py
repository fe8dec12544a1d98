"""One HTML file that needs no other. Whatever it is given stays text."""

import base64
import io
from collections.abc import Sequence
from dataclasses import dataclass
from importlib import resources
from typing import TYPE_CHECKING, Literal

import jinja2

if TYPE_CHECKING:
    from matplotlib.figure import Figure

Verdict = Literal["good", "bad"]
COLOURS = ("#7f7f7f", "#e69f00", "#0072b2", "#009e73", "#cc79a7", "#d55e00")  # told apart by the colour-blind


@dataclass(frozen=True)
class Marked:
    """A cell, or a line, in the colour of its verdict. Its words must say the same."""

    text: str
    verdict: Verdict | None

    def __str__(self) -> str:
        return self.text


@dataclass(frozen=True)
class Table:
    rows: Sequence[Sequence[str | Marked]]  # the first is the heading


@dataclass(frozen=True)
class Picture:
    png: bytes
    description: str

    @classmethod
    def of(cls, figure: Figure, description: str) -> Picture:
        figure.savefig(file := io.BytesIO(), format="png", dpi=130, metadata={"Software": None})
        return cls(file.getvalue(), description)

    @property
    def uri(self) -> str:
        return f"data:image/png;base64,{base64.b64encode(self.png).decode()}"


Part = str | Marked | Table | Picture  # a string is a paragraph


@dataclass(frozen=True)
class Section:
    heading: str  # may be empty
    parts: Sequence[Part]


def html_page(title: str, sections: Sequence[Section]) -> bytes:
    template = (resources.files(__package__) / "page.html").read_text("utf-8")
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    return environment.from_string(template).render(title=title, sections=sections).encode(errors="replace")
