"""The frameworks' words for an optimizer's tensors and settings, and the kind that each means."""

import re

from tensorkiln.training.document import UNKNOWN

_SETTINGS = {
    "lr": "learning_rate",
    "current_learning_rate": "learning_rate",
    "beta_1": "beta1",
    "beta_2": "beta2",
    "eps": "epsilon",
    "current_loss_scale": "loss_scale",
    "dynamic_scale": "loss_scale",
    "loss_scaling": "loss_scale",
    "use_nesterov": "nesterov",
}


_SLOTS = {
    **dict.fromkeys(("step", "global_step", "iter", "iteration", "iterations"), "step"),
    **dict.fromkeys(("good_steps", "step_counter"), "loss_scale_steps"),
    "beta1_power": "beta1_power",
    "beta2_power": "beta2_power",
    **dict.fromkeys(("exp_avg", "grad_avg"), "first_moment"),
    **dict.fromkeys(("exp_avg_sq", "square_avg"), "second_moment"),
    "max_exp_avg_sq": "max_second_moment",
    "momentum_buffer": "momentum",
    **dict.fromkeys(("sum", "gradient_squared_accumulator"), "sum_of_squares"),
    "exp_inf": "infinity_norm",
    "acc_delta": "squared_updates",
    "average": "weight_average",
}
_ADAM = {
    **dict.fromkeys(("m", "momentum"), "first_moment"),
    **dict.fromkeys(("v", "velocity"), "second_moment"),
    **dict.fromkeys(("vhat", "velocity_hat"), "max_second_moment"),
}
_MOMENTUM = dict.fromkeys(("m", "mom", "momentum", "accum"), "momentum")
_ADAGRAD = dict.fromkeys(("accum", "accumulator"), "sum_of_squares")
# The words of TensorFlow and Keras mean different things to different optimizers.
_SLOTS_BY_OPTIMIZER = {
    **dict.fromkeys(("adam", "adamw", "nadam", "lamb"), _ADAM),
    **dict.fromkeys(("sgd", "lion", "addsign", "powersign"), _MOMENTUM),
    **dict.fromkeys(("adagrad", "proximaladagrad"), _ADAGRAD),
    "adamax": _ADAM | dict.fromkeys(("v", "u", "norm"), "infinity_norm"),
    "rmsprop": {
        **_MOMENTUM,
        **dict.fromkeys(("ms", "rms", "velocity"), "second_moment"),
        **dict.fromkeys(("mg", "average_gradient"), "first_moment"),
    },
    "adadelta": {
        **dict.fromkeys(("accum", "accum_grad", "accumulated_grad"), "second_moment"),
        **dict.fromkeys(("accum_update", "accum_var", "accumulated_delta_var"), "squared_updates"),
    },
    "ftrl": _ADAGRAD | {"linear": "linear"},
    "adafactor": {},
    "muon": {},
}

OPTIMIZERS = frozenset(_SLOTS_BY_OPTIMIZER)
SLOT_WORDS = frozenset(_SLOTS).union(*_SLOTS_BY_OPTIMIZER.values())


def slot_kind(word: str, optimizer: str | None = None) -> str:
    return _SLOTS_BY_OPTIMIZER.get(optimizer or "", {}).get(word) or _SLOTS.get(word, UNKNOWN)


def setting_kind(word: str) -> str:
    snake = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", word).lower().lstrip("_")
    return _SETTINGS.get(snake, snake)
