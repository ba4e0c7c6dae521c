"""The keys that the image modality owns. A run of any other modality refuses them."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from trainer.config.section import Auto, Count, Natural, NonNegative, Positive, Probability, Section, Share, Text, key


class ImageKeys(Section):
    """These stand in the `data` section, beside the keys that every modality reads."""

    image_dir: Text = key("auto", "Where a table's ids or file names are found")
    axes: Literal["auto", "nhwc", "nchw"] = key("auto", "The order of an array's axes")
    dtype: Literal["auto", "uint8", "float32"] = key("auto", "What arrays and 16-bit images are read as")
    fill: float | None = key(None, "What replaces missing values in float data")
    alpha: Literal["auto", "drop", "white", "black", "keep"] = key(
        "auto", "Behind transparency, or `keep` it as a channel. auto takes a background that shows the images"
    )
    decode: Literal["host", "device"] = key("host", "Where JPEGs are decoded for random crops. It changes the run")
    mirror: Text | None = key(None, "The URL that the named sets are downloaded from")
    image_size: Auto | Count | tuple[Count, Count] = key("auto", "A side, or `[height, width]`")
    channels: Auto | Count = key("auto", "Grey can become any count, and colour 1")
    interpolation: Literal["auto", "bilinear", "bicubic"] = key("auto", "auto: pretrained weights', or bilinear")
    channel_order: Literal["rgb", "bgr"] = key("rgb", "The order of colours that the model gets")
    scale: Literal[1, 255] = key(1, "The value of a white pixel before normalisation")
    mean: Auto | float | tuple[float, ...] = key("auto", "One value, or one a channel, on that scale")
    std: Auto | Positive | tuple[Positive, ...] = key("auto", "Given as the mean is")
    resident_mb: NonNegative = key(1024, "The most that a process keeps in memory of each split")
    pack: bool = key(True, "Keep image files decoded in the pack, a cache on disk")
    pack_mb: Auto | NonNegative = key("auto", "The size up to which a split's pack holds them decoded")
    shrink_to: Count | None = key(None, "Shrink training images to this short side. It changes the run")
    jpeg_quality: Annotated[int, Field(ge=1, le=100)] | None = key(None, "Encode them again. It changes the run")
    decoder: Literal["auto", "pillow"] = key("auto", "`pillow` reads every file with Pillow, at 8 bits, and no HEIC")
    folders_first: bool = key(False, "Class folders win over every table that is not named for training")


class AugmentConfig(Section):
    selector = "preset"

    preset: Literal["auto", "none", "light", "cifar", "imagenet"] = key(
        "auto", "Gives the next five keys their defaults"
    )
    flip: bool | Literal["alternate"] | None = key(
        None, "Mirror half of the images. `alternate`: each in every other epoch"
    )
    pad: Natural | None = key(None, "Pad by this many pixels, and crop at random")
    pad_mode: Literal["black", "reflect"] | None = key(None, "What `pad` pads with. Default: black")
    crop_scale: tuple[Share, Share] | None = key(None, "A random resized crop's `[least, most]` share of the area")
    eval_crop: Share | None = key(None, "Without a random crop, keep this central share of the short side")
    fit: Literal["crop", "pad", "stretch"] = key("crop", "How an image of another shape gets the model's")
    square_crops: bool = key(False, "Random crops lie around a square, whatever the model's shape is")
    vflip: bool = key(False, "Turn half of the images upside down")
    rot90: bool = key(False, "Turn each by a random number of quarter turns")
    transform: Text | None = key(None, "`module:factory`, which returns your own transform of one training image")
    sizes: tuple[Count, ...] | None = key(None, "The heights to train at, one after the other")
    policy: Literal["none", "randaugment", "trivialaugment"] | None = key(None, "torchvision's automatic augmentation")
    policy_share: Auto | Probability | None = key(
        None, "The share of the images that get the policy. Default: all. auto: more in a run of more epochs"
    )
    policy_ops: Count | None = key(None, "RandAugment's operations for each image. Default: 2")
    policy_magnitude: Annotated[int, Field(ge=0, le=30)] | None = key(None, "RandAugment's strength. Default: 9")
    color_jitter: NonNegative | tuple[NonNegative, NonNegative, NonNegative] | None = key(
        None, "One strength, or those of brightness, contrast and saturation"
    )
    hue: Annotated[float, Field(ge=0, le=0.5)] | None = key(
        None, "Hue jitter: the most, as a share of the colour wheel"
    )
    lighting: NonNegative | None = key(None, "The strength of PCA lighting noise")
    cutout: Natural | None = key(None, "The side of a square to blank")
    erase: Probability | None = key(None, "The probability of random erasing")
    mixup: NonNegative | None = key(None, "Mixup's alpha")
    cutmix: NonNegative | None = key(None, "CutMix's alpha")

    @model_validator(mode="after")
    def _strength_is_for_randaugment(self) -> Self:
        if self.policy != "randaugment" and (self.policy_ops or self.policy_magnitude is not None):
            raise ValueError("policy_ops and policy_magnitude need policy randaugment: set them to null")
        return self

    @classmethod
    def outdated_by(cls, variant: Any) -> set[str]:
        return set(cls.model_fields) - {"preset"}

    @field_validator("crop_scale")
    @classmethod
    def _ascending(cls, scale: tuple[float, float] | None) -> tuple[float, float] | None:
        if scale and scale[0] > scale[1]:
            raise ValueError("give the smaller share first")
        return scale


class DistillConfig(Section):
    weights: Text | None = key(None, "The teacher's run, checkpoint or file")
    model: Text | None = key(None, "The teacher's `model.name`. Without weights, it is pretrained")
    args: dict[str, Any] = key({}, "Keyword arguments for the teacher")
    alpha: Share = key(0.5, "The teacher's share of the loss")
    temperature: Positive = key(2.0, "How much both models' scores are softened")
    match_classes: bool = key(True, "Match a pretrained teacher's classes by their names. false goes by their order")

    @model_validator(mode="after")
    def _has_a_teacher(self) -> Self:
        changed = any(getattr(self, key) != field.default for key, field in type(self).model_fields.items())
        if changed and not (self.weights or self.model):
            raise ValueError(
                "there is no teacher: set distill.weights to a run, or distill.model to a pretrained model"
            )
        return self


IMAGE_KEYS = (
    *(f"data.{name}" for name in ImageKeys.model_fields),
    *("augment", "distill", "eval.tta", "model.stem", "model.head_scale"),
)
