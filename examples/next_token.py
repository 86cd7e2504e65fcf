"""Which tokens make a language model say its next one? It needs the `torch` extra."""

import numpy as np
import torch
import transformers

import jtrace

NAME = "distilbert/distilgpt2"


class NextToken(torch.nn.Module):
    """A language model as a classifier, whose classes are its vocabulary."""

    def __init__(self):
        super().__init__()
        self.language_model = transformers.AutoModelForCausalLM.from_pretrained(NAME, use_safetensors=True)

    def forward(self, ids):
        return self.language_model(ids, logits_to_keep=1, use_cache=False).logits[:, -1]


tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
ids = np.array(tokenizer.encode("The president of the United"))

# GPT-2 has no mask token, so an ellipsis stands in for a deleted one.
(ellipsis,) = tokenizer.encode(" ...")
best = jtrace.trace(jtrace.from_torch(NextToken().eval()), ids, reference=ellipsis)
ranked = [tokenizer.decode([ids[place]]).strip() for place in best.order[::-1]]
print(f"Next comes {tokenizer.decode([int(best.target)])!r}. Most important first:", *ranked)
