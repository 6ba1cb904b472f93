"""PEFT adapters, each loaded onto its own copy of its base model."""

from typing import Any

from peft import PeftConfig, PeftModel, load_peft_weights
from transformers.utils.hub import cached_file

_PREFIX = "base_model.model."
_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


class Adapter:
    def __init__(self, name: str) -> None:
        self._name = name
        self._config: Any = PeftConfig.from_pretrained(name)
        # These depend on where a sequence starts, or add tokens to it.
        is_activated = getattr(self._config, "alora_invocation_tokens", None)
        if self._config.is_prompt_learning or is_activated:
            raise ValueError("only adapters that change weights, as LoRA does, can be served")
        if not self._config.base_model_name_or_path:
            raise ValueError("its adapter_config.json has no base_model_name_or_path")
        self.base: str = self._config.base_model_name_or_path
        self._shapes = {
            key.removeprefix(_PREFIX).replace(".base_layer", ""): weight.shape
            for key, weight in load_peft_weights(name, device="cpu").items()
        }
        saved = cached_file(
            name, "tokenizer_config.json", _raise_exceptions_for_missing_entries=False
        )
        self.tokenizer = name if saved else self.base

    def configure(self, config: Any, tokenizer: Any) -> None:
        """A reward adapter brings a head that the configuration of its base knows nothing of."""
        if self._config.task_type == "SEQ_CLS":
            config.architectures = ["ForSequenceClassification"]
            for head in self._shapes.keys() & _HEADS:
                config.num_labels = self._shapes[head][0]
            if getattr(config, "pad_token_id", None) is None:
                config.pad_token_id = tokenizer.pad_token_id

    def supplies(self, key: str) -> bool:
        return key in self._shapes

    def apply(self, network: Any, may_merge: bool) -> Any:
        """The network with the adapter in it. Merged, it runs as fast as its base."""
        embeddings = network.get_input_embeddings()
        for name, module in list(network.named_modules()):
            shape = self._shapes.get(f"{name}.weight")
            if module is embeddings and shape and shape != embeddings.weight.shape:
                network.resize_token_embeddings(shape[0], mean_resizing=False)  # for added tokens
        ends = (network.get_input_embeddings(), network.get_output_embeddings())
        end_names = tuple(f"{name}." for name, module in network.named_modules() if module in ends)
        # A change to one of two tied matrices would be merged into both.
        is_tied = ends[1] is not None and ends[0].weight is ends[1].weight
        if is_tied and any(key.startswith(end_names) for key in self._shapes):
            may_merge = False
        adapted: Any = PeftModel.from_pretrained(network, self._name, strict_adapter_check="error")
        return adapted.merge_and_unload() if may_merge else adapted.get_base_model()
