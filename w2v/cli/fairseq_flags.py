"""fairseq-train's flags, of both generations, as `w2v train` overrides."""

import argparse
import ast
import json
import logging
import shlex
from collections.abc import Callable
from typing import Any, NoReturn

import torch

from w2v.checkpoints.convert.fairseq import parse_layers
from w2v.errors import W2VError, require, suggest
from w2v.utils.settings import SAMPLE_RATE

logger = logging.getLogger(__name__)

Flags = dict[str, Any]


def _numbers(text: str) -> list[float]:
    try:
        value = ast.literal_eval(text)
        return [float(number) for number in (value if isinstance(value, list | tuple) else [value])]
    except (SyntaxError, TypeError) as error:
        raise ValueError(text) from error


def _names(group: str, kind: Callable[[str], Any], names: str) -> dict[str, tuple[str, Any]]:
    return {name: (f"{group}.{name}", kind) for name in names.split()}


# Flags that become one setting each. `bool` marks a switch.
DIRECT: dict[str, tuple[str, Any]] = {
    **_names("model", parse_layers, "conv_feature_layers conv_aggregator_layers"),
    **_names("model", str, "aggregator activation project_features vq_type"),
    **_names("model", int, "prediction_steps gru_dim vq_vars vq_groups vq_dim vq_depth"),
    **_names("model", float, "dropout dropout_features dropout_agg residual_scale vq_gamma"),
    **_names("model", bool, "no_conv_bias agg_zero_pad skip_connections_feat"),
    **_names("model", bool, "non_affine_group_norm combine_groups"),
    **_names("model", _numbers, "vq_temp"),
    **_names("task", int, "num_negatives cross_sample_negatives sample_distance"),
    **_names("task", bool, "balanced_classes"),
    **_names("optim", float, "weight_decay clip_norm power"),
    "adam_betas": ("optim.betas", _numbers),
    "adam_eps": ("optim.eps", float),
    "save_dir": ("run_dir", str),
    "seed": ("seed", int),
    "finetune_from_model": ("init_from", str),
    "num_workers": ("loader.workers", int),
    "data_buffer_size": ("loader.prefetch", int),
    "log_interval": ("trainer.log_every", int),
    "save_interval_updates": ("trainer.save_every", int),
    "validate_interval_updates": ("trainer.validate_every", int),
    "keep_interval_updates": ("trainer.keep_checkpoints", int),
    "keep_last_epochs": ("trainer.keep_checkpoints", int),
    "fp16_init_scale": ("trainer.loss_scale", float),
    "patience": ("trainer.early_stop", int),
    "profile": ("trainer.profile", bool),
}
# Flags that are read together with others.
COMBINED: dict[str, Any] = {
    **dict.fromkeys(("arch", "task", "criterion", "optimizer", "lr_scheduler", "offset"), str),
    **dict.fromkeys(("train_subset", "valid_subset", "restore_file", "wandb_project"), str),
    **dict.fromkeys(("lr", "update_freq", "loss_weights"), _numbers),
    **dict.fromkeys(("max_lr", "min_lr", "warmup_init_lr", "end_learning_rate"), float),
    **dict.fromkeys(("max_update", "max_epoch", "warmup_updates", "sample_rate"), int),
    **dict.fromkeys(("lr_period_updates", "total_num_update"), float),
    **dict.fromkeys(("max_tokens", "max_sample_size", "min_sample_size"), int),
    "distributed_world_size": int,
    **dict.fromkeys(("skip_connections_agg", "log_compression", "infonce"), bool),
    **dict.fromkeys(("fp16", "memory_efficient_fp16", "amp", "bf16", "cpu"), bool),
}
# Flags without a counterpart: those with a value, the switches, and what w2v does instead.
NOTED = [
    ("save_interval validate_interval", "",
     "w2v saves and validates by updates, and saves by the clock"),
    ("keep_best_checkpoints",
     "no_epoch_checkpoints no_last_checkpoints no_save no_save_optimizer_state",
     "w2v keeps the last, the best and trainer.keep_checkpoints numbered checkpoints"),
    ("best_checkpoint_metric", "disable_validation maximize_best_checkpoint_metric",
     "w2v always validates, and takes the lowest loss as best"),
    ("max_tokens_valid batch_size_valid fixed_validation_seed",
     "skip_invalid_size_inputs_valid_test",
     "validation uses training's batch size and fixed crops, and lists what it rejects"),
    ("batch_size max_sentences required_batch_size_multiple num_batch_buckets", "enable_padding",
     "batches are sized in seconds of audio, and always padded"),
    ("log_format tensorboard_logdir log_keys log_file", "no_progress_bar",
     "logs go to train.log, metrics.jsonl and tensorboard/ in the run folder"),
    ("ddp_backend distributed_backend distributed_port distributed_init_method bucket_cap_mb",
     "find_unused_parameters fast_stat_sync distributed_no_spawn",
     "w2v sets up DistributedDataParallel itself; use torchrun for several nodes"),
    ("fp16_scale_window fp16_scale_tolerance min_loss_scale threshold_loss_scale",
     "fp16_no_flatten_grads",
     "the loss scale stops at 1, where an update that overflows is redone in fp32"),
    ("stop_min_lr", "", "a low rate does not stop a run"),
    ("lr_shrink t_mult", "", "the cosine has one cycle, then stays at its floor"),
    ("empty_cache_freq", "", "running out of memory splits the batch and retries"),
    ("", "normalize", "the encoder's first norm already removes the level, but not a DC offset"),
    ("", "reset_optimizer reset_lr_scheduler reset_dataloader reset_meters",
     "a run folder always resumes whole, and init_from= always takes only the weights"),
]  # fmt: skip
_ALWAYS = [
    "Batches are padded instead of cropped to their shortest member, and a long recording gives "
    "several crops an epoch.",
    "A negative is never the positive. Unusable files are listed in rejected.tsv.",
    "`loss` is in bits per score; fairseq 0.12's unit is logged as `loss_fairseq`.",
]
_SCHEDULES = {"cosine": "cosine", "inverse_sqrt": "inverse_sqrt", "polynomial_decay": "polynomial"}
_SCHEDULES["fixed"] = "polynomial"  # one that ends where it starts


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        if message.startswith("unrecognized arguments: "):
            flag = message.split()[2].partition("=")[0]
            hint = suggest(flag, self._option_string_actions)
            raise W2VError(f"{flag} is not a flag w2v knows. {hint}")
        raise W2VError(f"{message}. See w2v fairseq-train --help.")


def parser() -> argparse.ArgumentParser:
    kinds = {name: kind for name, (_, kind) in DIRECT.items()} | COMBINED
    for valued, switches, _ in NOTED:
        kinds |= dict.fromkeys(valued.split(), str) | dict.fromkeys(switches.split(), bool)
    result = _Parser(
        "w2v fairseq-train",
        usage="%(prog)s data [fairseq's flags] [key=value ...] [--dry-run]",
        description="Pre-train wav2vec from the flags of fairseq-train. It first prints the same "
        "run as `w2v train` settings, and what will differ.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    result.add_argument("data", help="the manifest folder")
    result.add_argument("overrides", nargs="*", metavar="key=value", help="for w2v train")
    result.add_argument("--dry-run", action="store_true", help="print the command and stop")
    for name, kind in sorted(kinds.items()):
        names = [_flag(name), *{"arch": ["-a"], "weight_decay": ["--wd"]}.get(name, [])]
        how: dict[str, Any] = {"action": "store_true"} if kind is bool else {"type": kind}
        result.add_argument(*names, help=argparse.SUPPRESS, **how)
    return result


def as_overrides(arguments: list[str]) -> list[str] | None:
    """Says what the same run is in w2v. None for a dry run."""
    flags = vars(parser().parse_intermixed_args(arguments))
    dry_run = flags.pop("dry_run", False)
    overrides, notes = translate(flags, gpus=torch.cuda.device_count())
    words = " \\\n    ".join(map(shlex.quote, overrides))
    logger.info(f"The same run in w2v:\n\n  w2v train {words}")
    logger.info("\nWhat will differ:\n" + "".join(f"  - {note}\n" for note in notes))
    return None if dry_run else overrides


def translate(flags: Flags, gpus: int) -> tuple[list[str], list[str]]:
    """The overrides, and notes on what will differ. Every flag ends up in one or the other."""
    flags = dict(flags)
    older = "max_lr" in flags or flags.get("criterion") == "binary_cross_entropy"
    generation = "older flags, where --lr is the floor" if older else "flags of 0.12"
    notes = [f"These are read as fairseq's {generation}."]
    _check_job(flags)
    settings: dict[str, Any] = {"model": "wav2vec_large", **_data(flags), "run_dir": "checkpoints"}
    settings |= _model(flags, older) | _schedule(flags, older, notes) | _batch(flags, gpus, notes)
    for name, (key, _) in DIRECT.items():
        # For the counters, fairseq's 0 and -1 mean "off".
        if name in flags and not (key.startswith("trainer.") and flags[name] <= 0):
            settings[key] = flags.pop(name)
    if "restore_file" in flags:
        restore = flags.pop("restore_file")
        if restore != "checkpoint_last.pt":
            settings["init_from"] = restore
        notes.append(
            "--restore-file: a run folder resumes itself; another file gives only weights."
        )
    if project := flags.pop("wandb_project", None):
        settings["tracker"] = "wandb"
        notes.append(f"--wandb-project: set WANDB_PROJECT={project}, or the project is w2v.")
    extra = flags.pop("overrides", [])
    for valued, switches, instead in NOTED:
        if given := [name for name in f"{valued} {switches}".split() if flags.pop(name, None)]:
            notes.append(f"{', '.join(map(_flag, given))}: {instead}.")
    notes += [f"{_flag(name)} has no effect with these settings." for name in flags]
    if settings.get("model.aggregator") == "gru":
        notes.append("The GRU runs over time; fairseq's runs across the batch.")
    typed = {override.partition("=")[0] for override in extra}
    overrides = [f"{key}={_format(value)}" for key, value in settings.items() if key not in typed]
    return overrides + extra, notes + _ALWAYS


def _check_job(flags: Flags) -> None:
    supported = {
        "arch": ("wav2vec", "audio_cpc"),
        "task": ("audio_pretraining", "speech_pretraining"),
        "criterion": ("wav2vec", "binary_cross_entropy"),
        "optimizer": ("adam",),
        "sample_rate": (SAMPLE_RATE,),
    }
    for name, choices in supported.items():
        value = flags.pop(name, choices[0])
        require(value in choices, f"{_flag(name)} {value} is not supported; use {choices[0]}.")


def _data(flags: Flags) -> dict[str, Any]:
    folder = flags.pop("data")
    train, valid = flags.pop("train_subset", "train"), flags.pop("valid_subset", "valid")
    if (train, valid) == ("train", "valid"):
        return {"data": folder}
    lists = ",".join(f"{folder}/{name}.tsv" for name in valid.split(","))
    return {"data": f"{folder}/{train}.tsv", "valid": f"[{lists}]"}


def _model(flags: Flags, older: bool) -> dict[str, Any]:
    # fairseq's default encoder has one more 1x1 layer than the published recipe.
    encoder = "[(512, 10, 5), (512, 8, 4)] + [(512, 4, 2)] * 3 + [(512, 1, 1)] * 3"
    settings: dict[str, Any] = {"model.conv_feature_layers": parse_layers(encoder)}
    for name in ("skip_connections_agg", "log_compression"):  # they turned on, and now turn off
        settings[f"model.{name}"] = flags.pop(name, False) == older
    if flags.pop("infonce", False):
        settings["task.loss"] = "infonce"
    if (offset := flags.pop("offset", "auto")) != "auto":
        settings["task.offset"] = offset
    if flags.get("vq_type", "none") != "none":  # without a weight, fairseq leaves the term out
        settings["task.quantizer_weight"] = (flags.pop("loss_weights", None) or [0.0])[0]
    return settings


def _schedule(flags: Flags, older: bool, notes: list[str]) -> dict[str, Any]:
    name = flags.pop("lr_scheduler", "fixed")
    require(
        name in _SCHEDULES, f"--lr-scheduler {name} is not supported. {suggest(name, _SCHEDULES)}"
    )
    rates = flags.pop("lr", [0.25])
    require(len(rates) == 1, "--lr gives a rate for each epoch, which w2v lacks. Give one rate.")
    peak = rates[0]
    floor = 0.0
    warmup = flags.pop("warmup_updates", 4000 if name == "inverse_sqrt" else 0)
    if older and flags.pop("min_lr", None) is not None:
        notes.append(
            "--min-lr was a threshold that stopped the run; a low rate stops nothing here."
        )
    settings: dict[str, Any] = {"optim.schedule": _SCHEDULES[name], "optim.warmup_updates": warmup}
    if name == "cosine":
        require(not older or "max_lr" in flags, "With these flags the cosine needs --max-lr.")
        peak, floor = (flags.pop("max_lr"), peak) if older else (peak, flags.pop("min_lr", 0.0))
        if (period := flags.pop("lr_period_updates", -1)) > 0:
            settings["optim.decay_updates"] = warmup + int(period)
        notes.append("The cosine stays at its floor, where fairseq would start a new cycle.")
    elif name == "polynomial_decay":
        floor = flags.pop("end_learning_rate", 0.0)
        settings["optim.decay_updates"] = int(flags.pop("total_num_update", 1_000_000))
    start = flags.pop("warmup_init_lr", -1) if name in ("cosine", "inverse_sqrt") else 0.0
    return settings | {
        "optim.lr": peak,
        "optim.min_lr": peak if name == "fixed" else floor,
        "optim.warmup_init_lr": start if start >= 0 else floor,
        "optim.clip_norm": 25.0 if older else 0.0,
    }


def _batch(flags: Flags, gpus: int, notes: list[str]) -> dict[str, Any]:
    require("max_tokens" in flags, "Give --max-tokens, the samples per GPU and step.")
    require(flags.get("max_update") or flags.get("max_epoch"), "Give --max-update or --max-epoch.")
    gpus = 0 if flags.pop("cpu", False) else gpus
    ranks = flags.pop("distributed_world_size", max(1, gpus))
    tokens = flags.pop("max_tokens")
    steps = flags.pop("update_freq", [1])
    require(len(steps) == 1, "--update-freq varies by epoch, which w2v lacks. Give one value.")
    seconds = tokens * ranks * steps[0] / SAMPLE_RATE
    notes.append(
        f"--max-tokens is per GPU and step: {tokens} x {ranks} x {steps[0]:g} (--update-freq) "
        f"makes a global batch of {seconds:g} s, on however many devices."
    )
    half = [
        name for name in ("fp16", "memory_efficient_fp16", "amp", "bf16") if flags.pop(name, False)
    ]
    precision = "bf16" if "bf16" in half else "fp16"
    if half and not gpus:
        notes.append(f"{_flag(half[0])}: there is no GPU, so this trains in fp32.")
    settings = {
        "loader.crop_seconds": flags.pop("max_sample_size", tokens) / SAMPLE_RATE,
        "trainer.batch_seconds": seconds,
        "trainer.micro_batch_seconds": tokens / SAMPLE_RATE,
        "trainer.max_updates": flags.pop("max_update", 0) or None,
        "trainer.max_epochs": flags.pop("max_epoch", 0) or None,
        "trainer.paper_hours": None,  # the flags are the recipe, not the preset's paper
        "trainer.device": "cuda" if gpus else "cpu",
        "trainer.devices": min(ranks, max(1, gpus)),
        "trainer.precision": precision if half and gpus else "fp32",
    }
    if "min_sample_size" in flags:
        settings["min_seconds"] = flags.pop("min_sample_size") / SAMPLE_RATE
    return settings


def _flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def _format(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, separators=(",", ":"))
