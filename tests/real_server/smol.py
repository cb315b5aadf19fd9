"""Makes the model that llama-server runs in these tests, and prints its path.

    pip install --group test-model && python tests/real_server/smol.py

It downloads 270 MB of safetensors from Hugging Face, and converts them to GGUF in the user's cache folder.
"""

import json
import os
import tempfile
from pathlib import Path

REPOSITORY = "HuggingFaceTB/SmolLM2-135M-Instruct"
CACHE = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
MODEL_FILE = CACHE / "budget-otel" / "SmolLM2-135M-Instruct.gguf"


def download(name):
    from huggingface_hub import hf_hub_download

    return Path(hf_hub_download(REPOSITORY, name))


def read_json(name):
    return json.loads(download(name).read_bytes())


def describe_network(writer, config):
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_dimension_count(head_size(config))
    writer.add_rope_freq_base(config["rope_theta"])


def describe_tokenizer(writer, config):
    from gguf import TokenType

    tokenizer = read_json("tokenizer.json")
    ids = tokenizer["model"]["vocab"]
    tokens = sorted(ids, key=ids.get)
    control = {token["content"] for token in tokenizer["added_tokens"]}
    merges = tokenizer["model"]["merges"]

    # llama.cpp's names for byte-level BPE, and for the way this model splits text before it.
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(tokens)
    writer.add_token_types([TokenType.CONTROL if token in control else TokenType.NORMAL for token in tokens])
    writer.add_token_merges([" ".join(pair) if isinstance(pair, list) else pair for pair in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)
    writer.add_chat_template(read_json("tokenizer_config.json")["chat_template"])


def add_weights(writer, config):
    import gguf
    import ml_dtypes  # noqa: F401  # Teaches numpy the bfloat16 that the weights are stored in.
    from safetensors.numpy import load_file

    names = gguf.TensorNameMap(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    for name, stored in load_file(download("model.safetensors")).items():
        weights = stored.astype("float32")
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            weights = interleave_halves(weights, head_size(config))
        target = names.get_name(name.removesuffix(".weight")) + ".weight"
        if weights.ndim == 1:
            writer.add_tensor(target, weights)
        else:
            # Eight bits keep the tests short: a CPU writes a token as fast as it reads the weights.
            kind = gguf.GGMLQuantizationType.Q8_0
            writer.add_tensor(target, gguf.quantize(weights, kind), raw_dtype=kind)


def head_size(config):
    return config["hidden_size"] // config["num_attention_heads"]


def interleave_halves(weights, size):
    """Transformers rotates row i of a head with row i + size/2, but llama.cpp rotates neighbouring rows."""
    half = size // 2
    heads = range(0, len(weights), size)
    return weights[[head + row + offset for head in heads for row in range(half) for offset in (0, half)]]


def convert(path):
    from gguf import GGUFWriter

    config = read_json("config.json")
    writer = GGUFWriter(path, arch="llama")
    describe_network(writer, config)
    describe_tokenizer(writer, config)
    add_weights(writer, config)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def make():
    MODEL_FILE.parent.mkdir(parents=True, exist_ok=True)
    # An interrupted conversion must not be mistaken for the model.
    with tempfile.TemporaryDirectory(dir=MODEL_FILE.parent) as folder:
        draft = Path(folder, MODEL_FILE.name)
        convert(draft)
        draft.replace(MODEL_FILE)


if __name__ == "__main__":
    if not MODEL_FILE.exists():
        make()
    print(MODEL_FILE)
