"""SMC under a JSON schema, after a picture that is encoded once for all particles.

Usage: python examples/picture_smc.py [BACKEND]
"""

import sys

from PIL import Image, ImageDraw
from transformers import AutoProcessor

from genlm.backend import Grammar, load_model_by_name

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
SCHEMA = {
    "type": "object",
    "properties": {
        "shape": {"enum": ["circle", "square", "triangle"]},
        "color": {"enum": ["red", "green", "blue"]},
    },
    "required": ["shape", "color"],
    "additionalProperties": False,
}
QUESTION = "Give the shape and its color, in JSON."
CHAT = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": QUESTION}]}]

picture = Image.new("RGB", (512, 512), "white")
ImageDraw.Draw(picture).polygon([(256, 80), (80, 420), (432, 420)], fill="blue")
text = AutoProcessor.from_pretrained(MODEL).apply_chat_template(CHAT, add_generation_prompt=True)

with load_model_by_name(MODEL, *sys.argv[1:]) as lm:
    prompt = lm.add_images(text, picture, do_image_splitting=False)  # one tile, in place of 17
    grammar = Grammar.json(SCHEMA, separators=(", ", ": "))
    print(lm.smc_sync(prompt, max_tokens=32, particles=16, grammar=grammar, seed=0))
