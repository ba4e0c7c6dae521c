"""Does once what would take most of each start of `kill_and_resume.py`. The processes are forked afterwards."""

import gc
from importlib import import_module

from deepspeed.ops.op_builder.builder import _cpu_info
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

OWN = ["engine.folds", "backend.exact.adapters", "vision.modality", "text.modality"]
OTHERS = ["deepspeed.runtime.zero.muon.muon_optimizer", "transformers.models.llama.modeling_llama", "peft", "wandb"]
OTHERS += ["transformers.models.auto.tokenization_auto"]

for name in (*(f"trainer.{one}" for one in OWN), *OTHERS):
    import_module(name)
_cpu_info()
get_checkpoint_conversion_mapping("llama")
gc.freeze()  # or each collection in a forked process would copy all its pages
