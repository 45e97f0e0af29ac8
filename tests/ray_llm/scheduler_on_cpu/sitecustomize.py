"""Lets Ray's own SGLang class run on a CPU. Its scheduler actor selects a GPU in any case."""

from ray_ckpt.inputs.inside import after_import

after_import.call("torch.cuda", lambda cuda: setattr(cuda, "set_device", lambda device: None))
