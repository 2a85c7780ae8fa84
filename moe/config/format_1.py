"""The frozen default of each setting that may be absent from a format 1 checkpoint or manifest.

Never change an entry, even when the setting's default changes. Give a new setting an entry with the value that
reproduces the behavior from before it existed.
"""

FORMAT_1_DEFAULTS: dict[str, object] = {
    "model.moe.shared_hidden": None,
    "model.moe.shared_gate": False,
    "model.moe.init_scale": 1.0,
    "model.moe.router": "top_k",
    "model.moe.gate_dropout": 0.0,
    "model.moe.bias_space": "logits",
    "model.head_width": None,
    "model.attention_bias": "none",
    "model.qk_norm": "none",
    "model.tied": False,
    "model.embedding_scale": 1.0,
    "model.attention_scale": None,
    "model.residual_scale": 1.0,
    "model.logit_divisor": 1.0,
    "train.optimizer": "adamw",
    "train.schedule": "cosine",
    "train.warmup_steps": 20,
    "train.decay_fraction": 0.5,
    "train.beta1": 0.9,
    "train.beta2": 0.95,
    "train.momentum": 0.9,
    "train.keep_every": None,
    "train.validate_every": None,
    "train.repeat_after": None,
    "train.domain_weights": (),
    "train.start_from": "",
    "train.upcycle": False,
    "train.fresh_gate": False,
    "train.trainable": "all",
    "train.trainable_layers": (),
    "train.trainable_experts": (),
    "train.trainable_columns": False,
    "data.task": "arithmetic",
    "data.modulus": 64,
    "data.operand_skew": 0.0,
    "sweep.max_seeds": None,
    "recipe.revival": "none",
    "recipe.revival_window": 25,
    "recipe.revival_threshold": 0.3,
    "recipe.revival_boost": 2.0,
    "recipe.revival_noise": 1.0,
    "recipe.revival_steps": 25,
    "recipe.revival_until": 0.75,
    "recipe.router_warmup": 0.0,
    "recipe.pairs": "",
    "recipe.pairs_per_step": 8,
    "recipe.contrastive": 0.0,
    "recipe.domain_kl": 0.0,
    "recipe.domain_tuning": 0.0,
    "recipe.distillation": 0.0,
}

# The settings that format 1 stores and that have since been removed, with their defaults.
REMOVED_SETTINGS: dict[str, object] = {
    "data.keep_blank_lines": False,
}
