"""The names of the classes that pretrained models score."""

from collections import Counter

_SUBSETS = {1000: "imagenet-1k", 11821: "imagenet-12k", 21841: "imagenet-22k"}


def published_classes(count: int) -> tuple[list[str], dict[str, int]]:
    """Returns the names for a head of this size, and each class's number by its other names, if it is ImageNet's."""
    numbers = {str(index): index for index in range(count)}
    if count not in _SUBSETS:
        return list(numbers), {}
    from timm.data import ImageNetInfo

    info = ImageNetInfo(_SUBSETS[count])
    synsets, full = info.label_names(), [info.index_to_description(index) for index in range(count)]
    short = [names.partition(",")[0] for names in full]
    uses = Counter(short)  # a crane is a bird, and a machine
    classes = [name if uses[name] == 1 else f"{name} ({synset})" for name, synset in zip(short, synsets, strict=True)]
    return classes, numbers | {name: index for names in (full, synsets) for index, name in enumerate(names)}
