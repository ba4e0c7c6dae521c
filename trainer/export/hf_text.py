"""A run on text as a folder for `from_pretrained`."""

from pathlib import Path
from typing import Any

import torch

from trainer.checkpoint.pretrained import explaining
from trainer.checkpoint.sources import Weights
from trainer.config.schema import ModelConfig
from trainer.config.text import LoraConfig
from trainer.data.targets import Target
from trainer.errors import UserError
from trainer.export.hf_folder import TYPES, ExportFolder, check_scores, with_own_units
from trainer.models.placeholders import load_all
from trainer.models.weightless import ReadingAsNeeded
from trainer.text.preprocessing import TextPreprocessing
from trainer.text.trained import checkpoint_as_run, first_model, trained_model
from trainer.text.writing import merged, write_adapter, write_model

_TEXT = "The first thing to check is that the two agree."


def export_text_model(weights: Weights, out: Path, merge: bool, dtype: str) -> dict[str, Any]:
    recorded, target = TextPreprocessing.of(weights.preprocessing, weights.origin), Target(**weights.target or {})
    is_adapter = bool(recorded.lora.rank) and not merge
    if is_adapter and target.mean:
        raise UserError(f"The adapter of {weights.origin} gives standardised values. Add --merge.")
    folder = ExportFolder(out)
    model, ids = trained_model(weights, recorded), torch.tensor([recorded.encoder.to_classify([_TEXT])[0].tolist()])
    expected = _scores(model, ids) * torch.tensor(target.std or 1.0) + torch.tensor(target.mean or 0.0)
    model = model if is_adapter else with_own_units(merged(model), target)
    with folder.drafting() as draft:
        if is_adapter:
            write_adapter(model, recorded, draft)
        else:
            write_model(model, recorded, draft, TYPES[dtype])
        del model
        difference = check_scores(_scores(_loaded(draft, recorded, weights, is_adapter), ids), expected, dtype)
    return folder.facts("adapter" if is_adapter else "merged model" if recorded.lora.rank else "model", difference)


@torch.no_grad()
def _scores(model: Any, ids: torch.Tensor) -> torch.Tensor:
    with ReadingAsNeeded():
        return model.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.float()


def _loaded(folder: Path, recorded: TextPreprocessing, weights: Weights, is_adapter: bool) -> Any:
    """transformers and peft read the files. The base's matrices are left in them until the pass needs each."""
    import peft

    if not is_adapter:
        written = checkpoint_as_run(ModelConfig(name=str(folder)))
        return trained_model(written, TextPreprocessing.of(written.preprocessing, str(folder)))
    base = first_model(weights, recorded.model_copy(update={"lora": LoraConfig()}))
    for path in peft.LoraConfig.from_pretrained(str(folder)).modules_to_save or ():
        for _, module in filter(lambda item: item[0].endswith(path), base.named_modules()):
            load_all(module)
    with explaining("peft cannot load the export, so nothing is written"):
        return peft.PeftModel.from_pretrained(base, folder, torch_device="cpu")
