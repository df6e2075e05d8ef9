"""Continuous batching with a Llama-style model's weights, directly on `KVCache` and `cached_attention`.

Requests arrive and end at different steps, prefill is chunked, and all share the pages of one system prompt.

python docs/examples/generate.py "Why is the sky blue?" "What is 2 + 2?" --check
"""

import argparse
import itertools
from collections import deque
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers

import flashpos as fp

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SYSTEM = "You are a patient tutor. Answer each question in one short, plain sentence that a child could follow."
QUESTIONS = [
    "What is the capital of France?",
    "A baker has twelve eggs, uses five for a cake and three for a pie, and then buys six more. How many has she now?",
    "Why is the sky blue?",
    "Name a large animal.",
    "What do bees make?",
]
PAGE_SIZE = 16


@dataclass
class Request:
    pending_tokens: list[int]  # The rest of the prompt, or the last generated token.
    output_tokens: list[int] = field(default_factory=list)


@torch.no_grad()
def run_step(model: Any, caches: list[fp.KVCache], tokens: dict[int, list[int]]) -> list[int]:
    """Feeds each sequence its tokens, packed, and gives its greedy next one. transformers supplies the other layers."""
    decoder, rope, scale = model.model, fp.hf.rope_from_config(model.config), fp.hf.scale_from_config(model.config)
    sequences, new_lengths = list(tokens), [len(each) for each in tokens.values()]
    x = decoder.embed_tokens(torch.tensor([*itertools.chain(*tokens.values())], device=model.device))
    for layer, cache in zip(decoder.layers, caches, strict=True):
        attention, normed = layer.self_attn, layer.input_layernorm(x)
        projections = attention.q_proj, attention.k_proj, attention.v_proj
        q, k, v = (project(normed).unflatten(-1, (-1, cache.head_dim)) for project in projections)
        out = fp.cached_attention(q, k, v, cache, rope=rope, scale=scale, sequences=sequences, new_lengths=new_lengths)
        x = x + attention.o_proj(out.flatten(1))
        x = x + layer.mlp(layer.post_attention_layernorm(x))
    last_tokens = [end - 1 for end in itertools.accumulate(new_lengths)]
    return model.lm_head(decoder.norm(x[last_tokens])).argmax(-1).tolist()


def serve_requests(
    model: Any,
    system: list[int],
    prompts: list[list[int]],
    max_new_tokens: int,
    max_batch_size: int = 3,
    chunk_size: int = 24,
) -> list[list[int]]:
    """The answer to `system` + each prompt. One request arrives at each step, and waits for a free sequence."""
    config, max_request_tokens = model.config, max(map(len, prompts)) + max_new_tokens
    # The system prompt's full pages are stored once. Its last page is copied when a request writes to it.
    num_pages = len(system) // PAGE_SIZE + 1 + max_batch_size * (max_request_tokens // PAGE_SIZE + 2)
    shape = max_batch_size + 1, len(system) + max_request_tokens, config.num_key_value_heads, config.head_dim
    options = {"dtype": model.dtype, "device": model.device, "page_size": PAGE_SIZE, "num_pages": num_pages}
    caches = [fp.KVCache(*shape, **options) for _ in model.model.layers]
    run_step(model, caches, {0: system})

    requests = [Request(prompt) for prompt in prompts]
    waiting, running = deque(requests), {}
    while waiting or running:
        if waiting and len(running) < max_batch_size:
            seq_index = min(set(range(1, max_batch_size + 1)) - set(running))
            running[seq_index] = waiting.popleft()
            for cache in caches:
                cache.fork(0, seq_index)
        tokens = {seq_index: request.pending_tokens[:chunk_size] for seq_index, request in running.items()}
        for seq_index, token in zip(tokens, run_step(model, caches, tokens), strict=True):
            request = running[seq_index]
            request.pending_tokens = request.pending_tokens[chunk_size:]
            if request.pending_tokens:
                continue
            request.output_tokens.append(token)
            request.pending_tokens = [token]
            if token == config.eos_token_id or len(request.output_tokens) == max_new_tokens:
                del running[seq_index]
                for cache in caches:
                    cache.reset(seq_index)
    return [request.output_tokens for request in requests]


def main() -> None:
    parser = argparse.ArgumentParser(description=f"Answers questions with {MODEL}, with continuous batching.")
    parser.add_argument("questions", nargs="*", default=QUESTIONS)
    parser.add_argument("--tokens", type=int, default=32, help="the maximum number of tokens in an answer")
    parser.add_argument("--check", action="store_true", help="compare with transformers' greedy tokens")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error(f"--tokens must be at least 1, got {arguments.tokens}")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    # In fp32, since two bf16 implementations round differently and can diverge at a near tie.
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32).to(device)
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    system_messages = [{"role": "system", "content": SYSTEM}]
    system = tokenizer.apply_chat_template(system_messages).input_ids
    chats = [[*system_messages, {"role": "user", "content": question}] for question in arguments.questions]
    prompts = [tokenizer.apply_chat_template(chat, add_generation_prompt=True).input_ids for chat in chats]

    answers = serve_requests(model, system, [prompt[len(system) :] for prompt in prompts], arguments.tokens)
    for question, prompt, answer in zip(arguments.questions, prompts, answers, strict=True):
        print(f"{question}\n    {tokenizer.decode(answer, skip_special_tokens=True)}")
        if arguments.check:
            ids = torch.tensor([prompt], device=device)
            options = {"attention_mask": torch.ones_like(ids), "max_new_tokens": arguments.tokens, "do_sample": False}
            if answer != (expected := model.generate(ids, **options)[0, len(prompt) :].tolist()):
                raise SystemExit(f"transformers' tokens differ: {tokenizer.decode(expected)!r}")
    if arguments.check:
        print(f"All {sum(map(len, answers))} tokens equal transformers'.")


if __name__ == "__main__":
    main()
