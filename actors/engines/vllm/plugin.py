"""The entry point in the group vllm.general_plugins, which vLLM calls in each of its processes."""


def register() -> None:
    from vllm import ModelRegistry

    # vLLM looks a drafter up by the name in its config, and then by that name behind its method's.
    for architecture in ("Qwen3DFlyModel", "DFlashQwen3DFlyModel"):
        ModelRegistry.register_model(architecture, "actors.engines.vllm.dfly:DFlyForCausalLM")
