"""Decides which series belong to one person. In doubt they do, so that no one is on both sides of a split."""

import hashlib
from collections.abc import Iterable

from fedct.dicom.header import Identity

_Clue = tuple[str, ...]


def patient_keys(identities: Iterable[Identity]) -> dict[Identity, str]:
    """An opaque key for each, equal wherever a chain of shared clues links two of them."""
    people = set(identities)
    names_without_id = {person.name for person in people if not person.patient_id}
    leaders: dict[_Clue, _Clue] = {}

    def leader(clue: _Clue) -> _Clue:
        while (above := leaders.setdefault(clue, clue)) != clue:
            leaders[clue] = leaders[above]  # shortens the next search
            clue = above
        return clue

    clues = {person: _clues(person, names_without_id) for person in people}
    for linked in clues.values():
        roots = [leader(clue) for clue in linked]
        # The least clue leads, and an ID sorts first: the key then survives new studies of the patient.
        leaders.update(dict.fromkeys(roots, min(roots)))
    return {
        person: hashlib.sha256("\0".join(leader(linked[0])).encode()).hexdigest()[:16]
        for person, linked in clues.items()
    }


def _clues(person: Identity, names_without_id: set[str]) -> list[_Clue]:
    clues: list[_Clue] = [("id", person.patient_id)] if person.patient_id else []
    if not person.patient_id or (person.name and person.name in names_without_id):
        clues.append(("name", person.name))
    # De-identification gives whole cohorts one name and a birthday on 1 January.
    if person.name and person.birth_date and not person.birth_date.endswith("0101"):
        clues.append(("name", person.name, person.birth_date))
    if person.study_uid:
        clues.append(("study", person.study_uid))
    return clues
