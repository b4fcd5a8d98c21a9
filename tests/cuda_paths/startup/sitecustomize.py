"""The few changes that Python code needs on the stand-in. null_cuda.py has every interpreter run this as it starts.

Each is made when its module is imported, so that a process imports no more than it would on a real card.
"""

import ctypes
import functools
import importlib.util
import sys
import warnings


def _torch(torch):
    torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN has no stand-in
    # torch refuses CUDA in the forks of a process that has counted its cards. This driver has no state to lose.
    torch._C._cuda_getDeviceCount = lambda: 1
    warnings.filterwarnings("ignore", r"\s*Online softmax")


def _backbone(backbone):
    """The probe of a model's head reads logits, and they are zero here. It still runs, but the config answers."""
    probe = backbone._probe_head

    def probe_head(model, head):
        projection, vocab_size = probe(model, head)
        if model.device.type == "cuda":
            softcap = getattr(model.config.get_text_config(), "final_logit_softcapping", None)
            projection = backbone.Projection(head, softcap=softcap)
        return projection, vocab_size

    backbone._probe_head = probe_head


def _hardware(hardware):
    """The host has the memory that the stand-in gives it, less what is pinned."""
    free_memory, driver = hardware.free_memory, ctypes.CDLL("libcuda.so.1")
    driver.null_host_capacity.restype = ctypes.c_size_t

    def free(device):
        if device.type != "cpu":
            return free_memory(device)
        return max(0, driver.null_host_capacity() - ctypes.c_long.in_dll(driver, "null_pinned").value)

    hardware.free_memory = free


def _host(host):
    """No kernel writes here, so the trial of the host's memory fails. It still runs, and is kept as `__wrapped__`."""
    trial = host._kernels_reach_host
    host._kernels_reach_host = functools.wraps(trial)(lambda device: trial(device) or True)


class _AfterImport:
    def __init__(self, changes):
        self._changes, self._finding = changes, False

    def find_spec(self, name, path, target=None):
        if name not in self._changes or self._finding:
            return None
        self._finding = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._finding = False
        if spec is not None:
            execute = spec.loader.exec_module
            spec.loader.exec_module = lambda module: (execute(module), self._changes[name](module))
        return spec


_CHANGES = {
    "torch": _torch,
    "burnish.model.backbone": _backbone,
    "burnish.model.hardware": _hardware,
    "burnish.model.memory.host": _host,
}
sys.meta_path.insert(0, _AfterImport(_CHANGES))
