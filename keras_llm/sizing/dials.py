"""An architecture's dials in words."""

from collections import Counter

from keras_llm.architecture import Architecture, HyperConnections

GPT2 = {
    "Norm": "LayerNorm",
    "Positions": "learned",
    "Attention": "MHA",
    "Window": "none",
    "Activation": "GELU",
    "MLP": "dense, 4x",
    "Output head": "tied",
}


def describe(a: Architecture) -> dict[str, str]:
    """The keys are those of `GPT2`."""
    described = [[body.describe(a.hidden_size) for body in block.bodies] for block in a.blocks]

    def words(row: str, bodies: list[dict[str, str]]) -> list[str]:
        return list(dict.fromkeys(filter(None, (each.get(row) for each in bodies))))

    def per_layer(row: str) -> str:
        counts = Counter(" + ".join(words(row, bodies)) or "none" for bodies in described)
        if len(counts) == 1:
            return next(iter(counts))
        return "\n".join(f"{text} in {n} layer{'s' if n > 1 else ''}" for text, n in counts.items())

    first, norm = a.blocks[0], ["LayerNorm" if a.norm.kind == "layer" else "RMSNorm"]
    if first.branches[0].after:
        norm.append("before and after" if first.branches[0].before else "after")
    norm += ["parallel branches"] if any(stage[1:] for stage in first.stages) else []
    norm += [f"{a.streams.count} streams"] if isinstance(a.streams, HyperConnections) else []
    cap = f", soft cap {a.logit_soft_cap:g}" if a.logit_soft_cap else ""
    return {row: per_layer(row) for row in GPT2} | {
        "Norm": ", ".join(norm + words("Norm", [each for block in described for each in block])),
        "Positions": "learned" if a.learned_positions else per_layer("Positions"),
        "Output head": ("tied" if a.tied else "untied") + cap,
    }


def cache_savers(a: Architecture, context: int) -> list[str]:
    """The dials that make the cache smaller than that of plain MHA."""
    return list(dict.fromkeys(saver for body in a.bodies for saver in body.cache_savers(context)))
