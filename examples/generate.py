"""Generate text greedily from a Hugging Face model, and compare tokens a second with Inductor's.

    python examples/generate.py HuggingFaceTB/SmolLM2-135M-Instruct --prompt "The capital of France is"

A whole step, the choice of the next token included, is one CUDA graph. The host only replays it, and reads the tokens
once at the end. Without a GPU, set BUFOPS_SIMULATE=1 and ask for a few tokens.
"""

import argparse
import time

import torch
import transformers


class Generator:
    """Continues prompts of one shape. All state lies on the device, at fixed addresses."""

    def __init__(self, model, prompt_shape, new_tokens, backend):
        batch, length = prompt_shape
        self.model, self.new_tokens = model, new_tokens
        # Full-length layers, since those of a sliding window count on the host. The model's mask applies the window.
        layers = [transformers.StaticLayer(length + new_tokens) for _ in range(model.config.num_hidden_layers)]
        self.cache = transformers.Cache(layers=layers)
        self.tokens = torch.zeros(batch, new_tokens, dtype=torch.long, device=model.device)
        self.last, self.count = self.tokens[:, :1].clone(), self.tokens.new_zeros(1)
        self.compiled = torch.compile(self.advance, backend=backend, fullgraph=True, dynamic=False)
        self.step = None

    def advance(self, tokens):
        logits = self.model(tokens, past_key_values=self.cache, use_cache=True, logits_to_keep=1).logits
        chosen = logits.argmax(-1)
        self.tokens.index_copy_(1, self.count, chosen)
        self.last.copy_(chosen)
        self.count += 1

    def start(self, prompt):
        """Reads the prompt eagerly, which gives the first token."""
        self.cache.reset()
        self.count.zero_()
        self.advance(prompt)

    @torch.no_grad()
    def prepare(self, prompt):
        if self.step is None:
            self.start(prompt)
            self.step = lambda: self.compiled(self.last)
            self.step()  # compiles and tunes
            if prompt.is_cuda:
                with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                    self.step()
                self.step = graph.replay
        self.start(prompt)

    @torch.no_grad()
    def finish(self):
        for _ in range(self.new_tokens - 1):
            self.step()
        return self.tokens.tolist()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("--prompt", default="The three laws of thermodynamics are")
    parser.add_argument("--tokens", type=int, default=256, help="how many to generate, at least 2")
    parser.add_argument("--backends", nargs="+", default=["bufops", "inductor"])
    arguments = parser.parse_args()
    if arguments.tokens < 2:
        parser.error("--tokens must be at least 2, since the first token comes from the prompt's pass")

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(arguments.model)
    model = transformers.AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.bfloat16).to(device)
    prompt = tokenizer(arguments.prompt, return_tensors="pt").input_ids.to(device)
    for backend in arguments.backends:
        generator = Generator(model, prompt.shape, arguments.tokens, backend)
        generator.prepare(prompt)
        generator.count.item()  # waits for the prompt's pass
        start = time.perf_counter()
        (tokens,) = generator.finish()
        rate = (len(tokens) - 1) / (time.perf_counter() - start)
        end = tokens.index(tokenizer.eos_token_id) if tokenizer.eos_token_id in tokens else None
        print(f"{backend}: {rate:.1f} tokens a second\n{arguments.prompt}{tokenizer.decode(tokens[:end])}\n")


if __name__ == "__main__":
    main()
