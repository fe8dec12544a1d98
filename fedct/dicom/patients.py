"""Decides which series belong to one person. In doubt they do, so that no one is on both sides of a split."""

import hashlib
import re
from collections.abc import Iterable, Mapping, Sequence

from fedct.dicom.header import Identity

_Clue = tuple[str, ...]
_PLACEHOLDER_ID = re.compile(r"anon(ym(ous|i[sz]ed)?)?|unknown|none|no.?id|removed")
# The 2016 Mayo Clinic challenge names each series apart, as L067_FD_3_1 and L067_QD_3_1.
_MAYO_NAME = re.compile(r"(l\d{3})[ _][fq]d[ _].*")


def patient_keys(identities: Iterable[Identity]) -> dict[Identity, str]:
    """An opaque key for each, equal wherever a chain of shared clues links two of them."""
    people = {identity: _plain(identity) for identity in identities}
    names_without_id = {person.name for person in people.values() if not person.patient_id}
    clues = {identity: _clues(person, names_without_id) for identity, person in people.items()}
    # An ID sorts first, so the key survives new studies of the patient.
    return {identity: key_for(*clue) for identity, clue in leading_clues(clues).items()}


def leading_clues[K, C: (str, _Clue)](clues: Mapping[K, Sequence[C]]) -> dict[K, C]:
    """For each, the least clue of all those to which a chain of shared clues links it."""
    leaders: dict[C, C] = {}

    def leader(clue: C) -> C:
        while (above := leaders.setdefault(clue, clue)) != clue:
            leaders[clue] = leaders[above]  # shortens the next search
            clue = above
        return clue

    for linked in clues.values():
        roots = [leader(clue) for clue in linked]
        leaders.update(dict.fromkeys(roots, min(roots)))
    return {owner: leader(linked[0]) for owner, linked in clues.items()}


def is_named(identity: Identity) -> bool:
    return bool(_plain(identity).patient_id)


def key_for(*clue: str) -> str:
    return hashlib.sha256("\0".join(clue).encode(errors="surrogatepass")).hexdigest()[:16]


def _plain(person: Identity) -> Identity:
    if mayo := _MAYO_NAME.fullmatch(person.name) or _MAYO_NAME.fullmatch(person.patient_id):
        return Identity(mayo[1], "", "", "")
    return person._replace(patient_id="") if _PLACEHOLDER_ID.fullmatch(person.patient_id) else person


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
