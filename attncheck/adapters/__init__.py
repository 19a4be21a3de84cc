"""One library, one file. An adapter translates the contract into the library's native call, and repairs nothing.

Each imports its library inside the function, so that its source can stand alone in a repro script.
"""

from importlib.metadata import entry_points

from attncheck.harness.errors import UsageError, suggest

BUILT_IN = {
    "sdpa": "sdpa:dispatched",
    "sdpa-top-left": "sdpa:top_left",
    "sdpa-math": "sdpa:math",
    "sdpa-flash": "sdpa:flash",
    "sdpa-efficient": "sdpa:efficient",
    "sdpa-cudnn": "sdpa:cudnn",
    "mha": "mha:mha",
    "varlen": "torch_packed:varlen",
    "nested": "torch_packed:nested",
    "flex": "flex:eager",
    "flex-compiled": "flex:compiled",
    "flash": "flash:on_gpu",
    "flash-interpreted": "flash:interpreted",
    "flash4": "flash4:flash4",
    "xformers": "xformers:dispatched",
    "xformers-cutlass": "xformers:cutlass",
    "xformers-flash": "xformers:flash",
    "xformers-flash3": "xformers:flash3",
    "xformers-splitk": "xformers:splitk",
    "xformers-interpreted": "xformers:interpreted",
    "vllm": "vllm:on_gpu",
    "vllm-interpreted": "vllm:interpreted",
    "sglang": "sglang:on_gpu",
    "sglang-interpreted": "sglang:interpreted",
    "ggml": "ggml:ggml",
    "transformers-eager": "transformers:eager",
    "transformers-sdpa": "transformers:sdpa",
    "transformers-flex": "transformers:flex",
    "jax": "jax:on_cpu",
    "jax-cuda": "jax:on_gpu",
    "onnxruntime": "onnxruntime:onnx_attention",
}


def registered() -> dict[str, str]:
    """Every backend's name, and its "module:function"."""
    others = {point.name: f"{point.module}:{point.attr}" for point in entry_points(group="attncheck.backends")}
    return others | {name: f"{__name__}.{place}" for name, place in BUILT_IN.items()}


def locate(name: str) -> str:
    name = name.strip()
    module, colon, function = name.partition(":")
    if colon and module and function:
        return f"{module.removesuffix('.py').removeprefix('./').replace('/', '.')}:{function}"
    places = registered()
    if place := places.get(name) or places.get(name.lower()):
        return place
    raise UsageError(f"no backend is named {name!r}. {suggest(name, places)} For your own, give module:function.")
