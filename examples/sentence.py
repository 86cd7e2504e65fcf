"""Which words make a review positive? Usage: sentence.py [MODEL]"""

import sys

import jtrace

model = jtrace.models.load(sys.argv[1] if len(sys.argv) > 1 else "distilbert")
x = model.preprocess("A dull plot, but the acting is unforgettable.")

best = jtrace.trace(model, x, budget=300)
words = model.words(x)
print(f"{model.labels[best.target]}, most important first:", *(words[word] for word in best.order[::-1]))
jtrace.plot.words(jtrace.integrated_gradients(model, x), model, x, title="Integrated gradients").savefig("words.png")
