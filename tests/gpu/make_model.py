"""Run by the engine's Python: writes a tiny Llama with random weights, and a tokenizer of bytes, into a folder."""

import sys

import tokenizers
import torch
import transformers

alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
core = tokenizers.Tokenizer(tokenizers.models.BPE({piece: number for number, piece in enumerate(alphabet)}, []))
core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
core.decoder = tokenizers.decoders.ByteLevel()
tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
tokenizer.chat_template = "{% for message in messages %}{{ message['content'] }}{% endfor %}"
tokenizer.save_pretrained(sys.argv[1])

torch.manual_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "num_attention_heads": 2}
ends = dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"), tokenizer.eos_token_id)
config = transformers.LlamaConfig(vocab_size=len(tokenizer), max_position_embeddings=256, **sizes, **ends)
model = transformers.LlamaForCausalLM(config)
# Only letters can be likeliest, so that every answer is text and none is empty.
with torch.no_grad():
    others = [number for piece, number in tokenizer.get_vocab().items() if not (piece.isascii() and piece.isalpha())]
    model.lm_head.weight[others] = 0
model.save_pretrained(sys.argv[1])
