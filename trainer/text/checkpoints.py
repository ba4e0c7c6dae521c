"""The config, the tokenizer and the settings for generation that a checkpoint of transformers has."""

import base64
import json
import tempfile
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from trainer.checkpoint.pretrained import Checkpoint, explaining
from trainer.config.keys import did_you_mean
from trainer.errors import UserError
from trainer.utils.extras import require

_TEMPLATES = "additional_chat_templates"  # the folder of those for tools and other uses


class Description(NamedTuple):
    """All of a checkpoint but its weights."""

    config: Any
    tokenizer: Any
    generation: Any  # None where the checkpoint has no settings for it

    def save(self, folder: Path) -> None:
        for part in filter(lambda part: part is not None, self[:2]):
            part.save_pretrained(folder)
        if self.generation is not None:  # its own save refuses settings that published checkpoints have
            self.generation.to_json_file(folder / "generation_config.json")

    def packed(self) -> str:
        """Returns its files as one text, which goes wherever a run's weights go."""
        with tempfile.TemporaryDirectory() as folder:
            self.save(Path(folder))
            files = {
                str(path.relative_to(folder)): path.read_text("utf-8") for path in sorted(Path(folder).rglob("*.j*"))
            }
        return base64.b64encode(zlib.compress(json.dumps(files).encode())).decode()


def unpacked(packed: str) -> Description:
    with tempfile.TemporaryDirectory() as folder, explaining("The run's tokenizer and config cannot be read"):
        for name, content in json.loads(zlib.decompress(base64.b64decode(packed))).items():
            (place := Path(folder, _TEMPLATES if name.startswith(f"{_TEMPLATES}/") else "")).mkdir(exist_ok=True)
            (place / Path(name).name).write_text(content, "utf-8")
        return describe(Checkpoint("the run", None, Path(folder)), {})


def describe(checkpoint: Checkpoint, args: Mapping[str, Any]) -> Description:
    """`args` take the place of entries of its config. No code of the checkpoint's own is run."""
    require("Text", "transformers", "peft", "pyarrow")
    import transformers

    with explaining(f"transformers cannot read {checkpoint.name}"):
        config = transformers.AutoConfig.from_pretrained(checkpoint.folder, trust_remote_code=False)
        entries = config.to_dict()
        for name in args.keys() - entries.keys():
            raise UserError(
                f"model.args has {name}, which the config of {checkpoint.name} lacks.{did_you_mean(name, entries)}"
            )
        if args:  # such as the size of a head, which follows from others unless the file gives it
            config = type(config).from_dict(json.loads((checkpoint.folder / "config.json").read_bytes()) | dict(args))
        if not any(any(checkpoint.folder.glob(pattern)) for pattern in ("tokenizer.json", "vocab.*", "*.model")):
            raise UserError(f"{checkpoint.name} has no tokenizer. Save one into it with tokenizer.save_pretrained.")
        tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder, trust_remote_code=False)
        has_generation = (checkpoint.folder / "generation_config.json").is_file()
        generation = transformers.GenerationConfig.from_pretrained(checkpoint.folder) if has_generation else None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise UserError(
            f"The tokenizer of {checkpoint.name} does not say where its tokens begin. Give it a tokenizer.json."
        )
    return Description(config, tokenizer, generation)
