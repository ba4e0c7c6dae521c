"""Which samples validate: a hold-out or a fold, stratified, and with each group and all copies on one side.

No choice depends on the run's seed, so that seeds are compared on one split.
"""

import warnings
from dataclasses import dataclass
from typing import Self

import numpy as np

from trainer.config.data import DataConfig
from trainer.data.labels.parsing import sorted_classes
from trainer.data.records import Records
from trainer.data.splits.copies import identities
from trainer.data.splits.groups import LEAST_GROUPS, found_groups
from trainer.errors import UserError
from trainer.utils import log, some_of
from trainer.utils.seeding import Stream, derive, permutation

_ALWAYS_TRAINS = "-1"  # in a column of folds, as scikit-learn's PredefinedSplit has it
_MOST_BINS, _LEAST_IN_A_BIN = 10, 20
_PARTS_OF_GROUPS = 20  # that a hold-out is put together from
_MOST_STRATIFIED = 1 << 22  # groups times strata and parts. Past it the splitter takes minutes, and chance evens out


def strata(source: Records) -> np.ndarray:
    """Returns each sample's class, its rarest label, or the quantile of its first value."""
    if source.kind == "multiclass":
        return source.labels
    if source.kind == "multilabel":
        by_rarity = source.labels[:, np.argsort(source.counts(), kind="stable")]
        return np.where(by_rarity.any(1), by_rarity.argmax(1), len(source.classes))
    bins = min(_MOST_BINS, max(1, len(source) // _LEAST_IN_A_BIN))
    return np.argsort(np.argsort(source.labels[:, 0], kind="stable")) * bins // len(source)


@dataclass(frozen=True)
class Units:
    """The samples that must stay on one side: a group's, or copies of one sample."""

    first: np.ndarray  # for each sample, the first one of its unit
    groups: np.ndarray | None = None  # its unit's number, if the source has groups

    @classmethod
    def as_given(cls, source: Records) -> Self:
        """Knows only `data.group`, as `data.split_by=position` asks."""
        if "group" not in source.columns:
            return cls(np.arange(len(source)))
        return cls(_firsts(groups := np.unique(source.columns["group"], return_inverse=True)[1]), groups)

    @classmethod
    def of(cls, source: Records, config: DataConfig) -> Self:
        given = cls.as_given(source)
        if config.split_by == "position":
            return given
        copies, found = _firsts(identities([source])[0]), found_groups(source)
        if given.groups is None and not found:
            return cls(copies)
        first = _joined([copies, given.first, *map(_firsts, found.values())])
        if found:
            count, names = len(np.unique(first)), " and ".join(found)
            fix = "Set data.group to the column that must stay on one side, or to none."
            if count < LEAST_GROUPS:
                raise UserError(f"Samples that share a {names} form only {count} groups, too few to split. {fix}")
            log.info(f"Samples that share a {names} stay on one side, in {count:,} groups. data.group=none parts them.")
        # Where one column alone makes the groups, they are numbered as `data.group` has always numbered them.
        columns = (one for one in (given.groups, *found.values()) if one is not None and (_firsts(one) == first).all())
        return cls(first, np.unique(next(columns, first), return_inverse=True)[1])

    @property
    def leaders(self) -> np.ndarray:
        return np.flatnonzero(self.first == np.arange(len(self.first)))

    def spread(self, of_leaders: np.ndarray) -> np.ndarray:
        """Gives each sample the value of its unit's first one."""
        return of_leaders[np.searchsorted(self.leaders, self.first)]

    def wholly(self, chosen: np.ndarray) -> np.ndarray:
        """Keeps the chosen samples whose whole unit is chosen."""
        return ~np.isin(self.first, self.first[~chosen])


def _firsts(keys: np.ndarray) -> np.ndarray:
    _, first, places = np.unique(keys, return_index=True, return_inverse=True)
    return first[places]


def _joined(firsts: list[np.ndarray]) -> np.ndarray:
    from scipy.sparse import coo_matrix, csgraph

    count = len(firsts[0])
    starts, ends = np.tile(np.arange(count), len(firsts)), np.concatenate(firsts)
    links = coo_matrix((np.ones(len(ends), bool), (starts, ends)), shape=(count, count))
    return _firsts(csgraph.connected_components(links, directed=False)[1])


def drawn_holdout(source: Records, share: float, units: Units) -> np.ndarray:
    """Marks the same share of each stratum as held out."""
    if units.groups is not None:
        parts = min(len(units.leaders), max(_PARTS_OF_GROUPS, round(1 / share)))
        if parts < 2:
            raise UserError("All samples are of one group, which leaves none to validate on. Check data.group.")
        return _drawn_folds(source, parts, units) < min(max(1, round(share * parts)), parts - 1)
    own = strata(source)[units.leaders]
    shuffled, held = permutation(derive(0, Stream.HOLDOUT), len(own)), np.zeros(len(own), dtype=bool)
    by_class = shuffled[np.argsort(own[shuffled], kind="stable")]
    sizes = np.bincount(units.first)[units.leaders]
    for members in np.split(by_class, np.cumsum(np.bincount(own))[:-1]):
        if not source.has_labels:  # a greeting that opens a third of all conversations must not be the hold-out
            members = members[np.argsort(sizes[members] > share * len(source), kind="stable")]
        if len(members) > 1:
            held[members[: min(max(1, round(share * len(members))), len(members) - 1)]] = True
    return units.spread(held)


def fold_names(source: Records, config: DataConfig) -> list[str]:
    if isinstance(config.folds, int):
        _check_enough(Units.as_given(source), config.folds)
        return [str(number) for number in range(config.folds)]
    names = sorted_classes(set(_named_folds(source).tolist()) - {_ALWAYS_TRAINS})
    if len(set(_named_folds(source).tolist())) < 2:
        raise UserError(f"The column {config.folds} has one value, and so no folds. Check data.folds.")
    if unfit := [name for name in names if not name.replace("-", "").replace("_", "").replace(" ", "").isalnum()]:
        raise UserError(f"The column {config.folds} has {unfit[0]!r}, which cannot name a fold. Use numbers or words.")
    return names


def _check_enough(units: Units, folds: int) -> None:
    if (most := len(units.leaders)) < folds:
        raise UserError(
            f"data.folds is {folds}, for {most} {'samples' if units.groups is None else 'groups'}. Lower it."
        )


def drawn_fold(source: Records, config: DataConfig, fold: str, units: Units) -> np.ndarray:
    if fold not in (names := fold_names(source, config)):
        raise UserError(
            f"data.fold is {fold}, and the column {config.folds} has {some_of(names, 12)}. Name one of them."
        )
    if not isinstance(config.folds, int):
        return _named_folds(source) == fold
    _check_enough(units, config.folds)
    return _drawn_folds(source, config.folds, units) == int(fold)


def _named_folds(source: Records) -> np.ndarray:
    names, places = np.unique(source.columns["folds"], return_inverse=True)
    return np.array([name.removesuffix(".0") for name in names.tolist()])[places]  # as pandas may write them


def _drawn_folds(source: Records, count: int, units: Units) -> np.ndarray:
    from sklearn import model_selection as splitters

    own = strata(source)[units.leaders if (groups := units.groups) is None else slice(None)]
    folds = np.zeros(len(own), np.int64)
    can_stratify = np.bincount(own).max() >= count
    if groups is None:
        splitter = (splitters.StratifiedKFold if can_stratify else splitters.KFold)(count, shuffle=True, random_state=0)
    elif can_stratify and (groups.max() + 1) * count * max(own.max() + 1, 8) <= _MOST_STRATIFIED:
        splitter = splitters.StratifiedGroupKFold(count)
    else:
        splitter = splitters.GroupKFold(count)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # of a class with fewer samples than folds
        for fold, (_, members) in enumerate(splitter.split(own, own, groups)):
            folds[members] = fold
    return units.spread(folds) if groups is None else folds


def check_columns(source: Records, config: DataConfig) -> None:
    for key, name in config.other_columns.items():
        if key not in source.columns:
            raise UserError(f"data.{key} is {name}, and {config.origin} has no such column. Name one of its table.")
        if key in source.columns and len(gaps := np.flatnonzero(np.isin(source.columns[key], ("", "None", "nan")))):
            raise UserError(
                f"{source.name(gaps[0])} has nothing in the column {name}, as {len(gaps):,} in all. Fill it in."
            )


def check_groups_apart(train: Records, other: Records, title: str) -> None:
    own, others = (set(np.unique(source.columns.get("group", ())).tolist()) for source in (train, other))
    if shared := sorted(own & others):
        raise UserError(
            f"These groups are in both training and {title}: {some_of(shared)}. Keep each on one side, "
            "or remove data.group."
        )
