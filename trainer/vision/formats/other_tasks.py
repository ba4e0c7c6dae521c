"""Knowing a set for detection or segmentation by its layout, so that its refusal can say what it is."""

from pathlib import Path

from trainer.data.formats.naming import SPLIT_NAMES, words_of
from trainer.errors import UserError
from trainer.vision.formats.folder_roles import FolderRoles, class_parents
from trainer.vision.formats.listing import files_below, folders_in, image_folders

_PHOTOS = {"images", "image", "img", "imgs", "jpegimages", "photos"}
_MASKS = {"masks", "mask", "segmentation", "segmentations", "annotations", "labels", "gt", "trimaps"}
_DEPTH, _MOST_OPENED, _START = 3, 20, 1 << 20


def check_is_for_classes(root: Path, roles: FolderRoles) -> None:
    """Raises for annotated images that have neither class folders nor a table."""
    parents = class_parents([folder for own in roles.splits.values() for folder in own] or roles.wrappers[-1:])
    names = [set(words_of(folder.name)) for folder in image_folders(parents[0], most=_MOST_OPENED)]
    if any(not words & {*_PHOTOS, *_MASKS, *SPLIT_NAMES} for words in names):
        return
    files = list(files_below(root, _DEPTH))
    if any(file.suffix.lower() in (".csv", ".tsv", ".jsonl", ".ndjson") for file in files):
        return
    has_masks = any(words & _MASKS for words in names) and any(words & _PHOTOS for words in names)
    if kind := _by_annotations(files) or (has_masks and "a set of images and their masks, for segmentation"):
        raise UserError(
            f"{root} looks like {kind}. data.source takes classes, tags or values of whole images, from class folders "
            "or a table. For boxes or masks, give trainer.fit a dataset of your own, as the examples for detection "
            "and segmentation do."
        )


def _by_annotations(files: list[Path]) -> str | None:
    def any_has(ending: str, *marks: bytes) -> bool:
        for path in [file for file in files if file.suffix.lower() == ending and file.is_file()][:_MOST_OPENED]:
            with path.open("rb") as file:
                start = file.read(_START)
            if all(mark in start for mark in marks):
                return True
        return False

    if any_has(".json", b'"images"', b'"file_name"'):
        return "a COCO set, for detection or segmentation"
    if any_has(".xml", b"<annotation"):
        return "a Pascal VOC set, for detection or segmentation"
    for folder in {folder for file in files if file.suffix == ".txt" for folder in file.parents[:2]}:
        if folder.name == "labels" and "images" in (one.name for one in folders_in(folder.parent)):
            return "a YOLO set, for detection"
    return None
