"""Prose, code and chats: some to calibrate on, and others to judge by.

A licence or a famous book would not do, because a model knows it by heart. The prose is Debian's
package `fortunes`, the code is Python's library, and SmolLM2-1.7B writes the chats' replies.
"""

from __future__ import annotations

import subprocess
import sys
import sysconfig
from pathlib import Path

from benchmarks.models import PUBLISHED

KINDS = ("prose", "code", "chats")
_FORTUNES = Path("/usr/share/games/fortunes")
_PROSE = {"judged": "literature art wisdom", "calibration": "people science work education"}
_CODE = {"judged": "textwrap sched", "calibration": "calendar fractions shutil pprint"}
_QUESTIONS = {
    "judged": (
        "Why do leaves change colour in autumn?",
        "Write a short letter that asks a landlord to repair a heater.",
        "A train covers 210 km in 3 hours. How long does it need for 350 km? Show the steps.",
        "Write a JavaScript function that removes duplicates from a list, and explain it.",
        "Plan a weekend in Lisbon for someone who likes food and walking.",
        "What were the main causes of the French Revolution?",
        "Tell a bedtime story about a lighthouse keeper.",
        "I sleep badly before exams. What can I do?",
        "Compare renting a flat with buying one.",
        "Explain what a database index is to a beginner.",
        "Give me a recipe for lentil soup.",
        "Is it ever right to break a promise?",
    ),
    "calibration": (
        "How do vaccines train the immune system?",
        "Draft an email that moves a team meeting to Thursday.",
        "A shirt costs 40 euros after a discount of 20%. What did it cost before?",
        "Write a Python class for a queue with a size limit.",
        "What should I see in Kyoto in three days?",
        "Summarise the history of the printing press.",
        "Write a poem about a city in the rain.",
        "How do I start running without hurting my knees?",
        "What is inflation, and why do central banks care?",
        "Write an SQL query for the five customers who spent the most.",
        "How do I bake bread without a machine?",
        "What is the difference between knowledge and belief?",
        "Describe how a star is born and how it dies.",
        "Invent a dialogue between a detective and a nervous witness.",
        "Give tips for a first job interview.",
        "Why is the sea salty?",
    ),
}
_CHARACTERS = {"judged": 12_000, "calibration": 20_000}  # of prose, and of code


def text(use: str, kind: str, scratch: Path) -> Path:
    """`use` is "judged" or "calibration"."""
    if (file := scratch / f"{use}-{kind}.txt").exists():
        return file
    if kind == "chats":  # in a process of its own, whose memory is free again before any timing
        subprocess.run([sys.executable, "-m", __name__, use, file], check=True)
        return file
    if kind == "prose":
        sources = [_FORTUNES / name for name in _PROSE[use].split()]
    else:
        sources = [Path(sysconfig.get_path("stdlib"), f"{name}.py") for name in _CODE[use].split()]
    share = _CHARACTERS[use] // len(sources)
    pieces = (source.read_text("utf-8").replace("\n%\n", "\n\n")[:share] for source in sources)
    file.write_text("\n\n".join(pieces), "utf-8")
    return file


def calibration(scratch: Path) -> Path:
    """All three kinds, in one file."""
    each = (text("calibration", kind, scratch).read_text("utf-8") for kind in KINDS)
    (file := scratch / "calibration.txt").write_text("\n\n".join(each), "utf-8")
    return file


def _write_chats(use: str, file: Path) -> None:
    import keras_llm

    model = keras_llm.from_pretrained(PUBLISHED["smollm2-1.7b"], quantize="q8")
    chats = [[{"role": "user", "content": question}] for question in _QUESTIONS[use]]
    replies = model.chat(chats, max_new_tokens=320, temperature=0.8, seed=0)
    whole = ([*c, {"role": "assistant", "content": r}] for c, r in zip(chats, replies, strict=True))
    texts = (model.tokenizer.apply_chat_template(chat, False) for chat in whole)
    file.write_text("".join(texts), "utf-8")


if __name__ == "__main__":
    _write_chats(sys.argv[1], Path(sys.argv[2]))
