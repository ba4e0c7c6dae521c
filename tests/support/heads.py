"""Tiny models of transformers' heads for text, speech and vision, each with one batch of rows of unequal length."""

import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

LENGTHS = [3, 14, 4, 12, 2, 9, 5, 13]
_SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT = _SIZES | {"vocab_size": 30, "max_position_embeddings": 40, "pad_token_id": 0, "initializer_range": 0.1}
_LLAMA = _TEXT | {"num_key_value_heads": 2, "head_dim": 8, "bos_token_id": 1, "eos_token_id": 2}
_BART = {"vocab_size": 30, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 1, "init_std": 0.1}
_BART |= {
    f"{side}_{key}": size
    for side in ("encoder", "decoder")
    for key, size in (("layers", 1), ("attention_heads", 2), ("ffn_dim", 24))
}
_SPEECH = _SIZES | {
    "vocab_size": 8,
    "conv_dim": (8, 8),
    "conv_kernel": (4, 4),
    "conv_stride": (2, 2),
    "mask_time_prob": 0,
}
_SPEECH |= {"num_conv_pos_embeddings": 4, "num_conv_pos_embedding_groups": 2}
_VISION = _SIZES | {"image_size": 16, "patch_size": 8, "num_labels": 3}
_STAGES = {"hidden_sizes": [8, 8], "depths": [1, 1], "num_labels": 3}
_SEGFORMER = {
    "num_encoder_blocks": 2,
    "sr_ratios": [1, 1],
    "patch_sizes": [3, 3],
    "strides": [2, 2],
    "mlp_ratios": [1, 1],
}
_SEGFORMER |= _STAGES | {"num_attention_heads": [1, 1], "decoder_hidden_size": 8}
_WHISPER = _BART | {
    "num_mel_bins": 4,
    "max_source_positions": 6,
    "max_target_positions": 20,
    "bos_token_id": 1,
    "eos_token_id": 2,
}


def ids(length, vocabulary=30):
    return torch.randint(3, vocabulary, (length,))


def padded(rows):
    def column(key):
        values = [row[key] for row in rows]
        if isinstance(values[0], dict):
            return values
        return pad_sequence(values, True, -100 if key == "labels" else 0) if values[0].ndim else torch.stack(values)

    return {key: column(key) for key in rows[0]}


def _text(labels):
    def row(length):
        tokens = ids(length + 2)
        own = labels(tokens)
        return {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)} | (
            own if isinstance(own, dict) else {"labels": own}
        )

    return row


def _picture(labels):
    return lambda length: {"pixel_values": torch.randn(3, 16, 16), "labels": labels(length)}


def _speech(length):
    return {"input_values": torch.randn(160), "labels": ids(length, 8)}


def _choices(length):
    return {"input_ids": torch.stack([ids(6), ids(6)]), "labels": torch.tensor(length % 2)}


def _boxes(length):
    return {"class_labels": ids(1 + length % 3) % 3, "boxes": torch.rand(1 + length % 3, 4) / 4 + 0.25}


def _masked_patches(length):
    return {"pixel_values": torch.randn(3, 16, 16), "bool_masked_pos": torch.arange(4) <= length % 4}


causal, answer = _text(lambda tokens: tokens), _text(lambda tokens: ids(17 - len(tokens) % 9))
masked, tagged = (
    _text(lambda tokens: tokens.masked_fill(torch.arange(len(tokens)) % 3 > 0, -100)),
    _text(lambda tokens: tokens % 3),
)
one_class, classed = _text(lambda tokens: tokens[0] % 3), _picture(lambda length: torch.tensor(length % 3))
spans = _text(lambda tokens: {"start_positions": tokens[0] % 3, "end_positions": tokens[1] % 3})
pixels = _picture(lambda length: torch.randint(3, (16, 16)).masked_fill(torch.arange(16) < length, 255))
pretraining = _text(lambda tokens: {"labels": tokens, "next_sentence_label": tokens[0] % 2})

# By name: the class, its settings, and the maker of a row.
HEADS = {
    "llama": ("LlamaForCausalLM", _LLAMA, causal),
    "qwen2": ("Qwen2ForCausalLM", _LLAMA, causal),
    "mistral": ("MistralForCausalLM", _LLAMA | {"sliding_window": 4}, causal),
    "gemma2": ("Gemma2ForCausalLM", _LLAMA, causal),
    "mixtral": ("MixtralForCausalLM", _LLAMA | {"num_local_experts": 4}, causal),
    "mixtral-balanced": ("MixtralForCausalLM", _LLAMA | {"num_local_experts": 4, "output_router_logits": True}, causal),
    "gpt2": ("GPT2LMHeadModel", _TEXT | {"bos_token_id": 1, "eos_token_id": 2}, causal),
    "mamba": ("MambaForCausalLM", _TEXT | {"state_size": 4}, causal),
    "llama-classes": ("LlamaForSequenceClassification", _LLAMA | {"num_labels": 3}, one_class),
    "bert-masked": ("BertForMaskedLM", _TEXT, masked),
    "bert-classes": ("BertForSequenceClassification", _TEXT | {"num_labels": 3}, one_class),
    "bert-values": ("BertForSequenceClassification", _TEXT | {"num_labels": 1}, _text(lambda tokens: tokens[0] / 10)),
    "bert-tags": ("BertForSequenceClassification", _TEXT | {"num_labels": 3}, _text(lambda tokens: tokens[:3] % 2.0)),
    "bert-tokens": ("BertForTokenClassification", _TEXT | {"num_labels": 3}, tagged),
    "bert-spans": ("BertForQuestionAnswering", _TEXT, spans),
    "bert-choices": ("BertForMultipleChoice", _TEXT, _choices),
    "bert-pretraining": ("BertForPreTraining", _TEXT, pretraining),
    "electra": ("ElectraForPreTraining", _TEXT | {"embedding_size": 16}, _text(lambda tokens: tokens % 2)),
    "t5": ("T5ForConditionalGeneration", _BART | {"d_kv": 8, "d_ff": 24, "num_layers": 1, "num_heads": 2}, answer),
    "bart": ("BartForConditionalGeneration", _BART | {"max_position_embeddings": 40}, answer),
    "ctc": ("Wav2Vec2ForCTC", _SPEECH | {"ctc_loss_reduction": "mean"}, _speech),
    "ctc-sum": ("HubertForCTC", _SPEECH | {"ctc_loss_reduction": "sum"}, _speech),
    "speech-classes": (
        "Wav2Vec2ForSequenceClassification",
        _SPEECH | {"num_labels": 8},
        lambda n: _speech(n) | {"labels": ids(1, 8)[0]},
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        _WHISPER,
        lambda n: {"input_features": torch.randn(4, 12), "labels": ids(n)},
    ),
    "vit": ("ViTForImageClassification", _VISION, classed),
    "vit-masked": ("ViTForMaskedImageModeling", _VISION | {"encoder_stride": 8}, _masked_patches),
    "convnext": ("ConvNextForImageClassification", _STAGES | {"num_stages": 2}, classed),
    "segformer": ("SegformerForSemanticSegmentation", _SEGFORMER, pixels),
    "yolos": (
        "YolosForObjectDetection",
        _VISION | {"image_size": [16, 16], "num_detection_tokens": 4},
        _picture(_boxes),
    ),
    "clip": (
        "CLIPModel",
        {"text_config": _TEXT | {"bos_token_id": 1, "eos_token_id": 2}, "vision_config": _VISION, "projection_dim": 8},
        lambda _: {"input_ids": ids(6), "pixel_values": torch.randn(3, 16, 16)},
    ),
}


def head(name, **more):
    """Returns `fit`'s arguments. Nothing in the model draws, and any BatchNorm is in eval mode."""
    torch.manual_seed(0)
    kind, settings, row = HEADS[name]
    kind = getattr(transformers, kind)
    config = kind.config_class(**settings)
    for key, value in config.to_dict().items():
        if ("drop" in key and isinstance(value, float)) or key == "classifier_dropout":
            setattr(config, key, 0.0)
    config.update(more)
    model, extra = kind(config), {"return_loss": True} if name == "clip" else {}
    for norm in (one for one in model.modules() if isinstance(one, torch.nn.BatchNorm2d)):
        norm.eval()
    return {"model": model, "train_data": list(map(row, LENGTHS)), "collate": lambda rows: padded(rows) | extra}
