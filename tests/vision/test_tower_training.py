"""Fine-tuning on rows with images."""

import csv
import io
import json

import keras
import numpy as np
import pytest
import torch
from PIL import Image

import keras_llm
from helpers import HELLO, assert_close, fresh_model, fresh_vision, on_torch, tensors_of
from keras_llm.backends import backend
from keras_llm.text.chat.parts import as_parts
from tiny_vision import FOLDER, PICTURES, asking, expected, judged, picture

pytest.importorskip("PIL", "13", reason="the recordings round as Pillow does from 13 on")
RUN = {"steps": 2, "batch_size": 2, "learning_rate": 0.02, "verbose": False}
RUN |= {"validation_fraction": 0}
IMAGES = [picture(20, 28, seed) for seed in range(3)]


def answered(messages, reply):
    return {"messages": [*messages, {"role": "assistant", "content": reply}]}


def rows_with(images):
    return [
        answered(asking(f"Is it {n}?", image), f"No, {n + 1}.") for n, image in enumerate(images)
    ]


def losses_of(model, data, folder, method=keras_llm.finetune, **options):
    method(model, data, folder, **RUN | options)
    with (folder / "log.csv").open() as file:
        return [float(row["loss"]) for row in csv.DictReader(file)]


def png(image):
    Image.fromarray(image).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


FURTHER = ("gemma3", "gemma4", "gemma4_unified", "idefics3", "llama4", "qwen2_5_vl", "qwen4")


@pytest.mark.parametrize(
    ("name", "train_vision"),
    [("qwen3_vl", True), ("gemma3", False), *(on_torch(name, True) for name in FURTHER)],
)
def test_a_step_is_transformers(name, train_vision, tmp_path):
    """A row of text is packed beside the recorded one."""
    model, recorded = fresh_vision(name), expected(name)
    rows = [answered(recorded["messages"], "A cat."), answered(HELLO, "Hello.")]
    rows[0]["messages"][1] = rows[0]["messages"][1] | {"weight": 0}
    judge, total, count = judged(FOLDER / name, recorded["inputs"])[0], 0, 0
    for row, inputs in zip(rows, [recorded["inputs"], {}], strict=True):
        ids = model.prepare_inputs(row["messages"])["token_ids"]
        start = model.prepare_inputs(row["messages"][:-1])["token_ids"].shape[1]
        inputs = {k: torch.as_tensor(v) for k, v in inputs.items()}
        for key in inputs.keys() & {
            "input_ids",
            "attention_mask",
            "token_type_ids",
            "mm_token_type_ids",
        }:
            added = ids[:, start:] if key == "input_ids" else 0 * ids[:, start:] + ("mask" in key)
            inputs[key] = torch.cat([inputs[key], torch.as_tensor(added)], 1)
        logits = judge(**{"input_ids": torch.as_tensor(ids).long()} | inputs).logits[
            0, start - 1 : -1
        ]
        targets = torch.as_tensor(ids[0, start:]).long()
        total += torch.nn.functional.cross_entropy(logits, targets, reduction="sum")
        count += len(targets)
    (total / count).backward()

    step = {"steps": 1, "optimizer": keras.optimizers.SGD(0.1), "train_vision": train_vision}
    step |= {"learning_rate": None, "remat": name in ("qwen3_vl", "gemma4")}
    assert_close(losses_of(model, rows, tmp_path, **step), [total.item() / count])
    tuned = dict(judged(tmp_path, recorded["inputs"])[0].named_parameters())
    for key, before in judge.named_parameters():
        is_text = any(word in key for word in ("language_model", "text_model", "lm_head"))
        learns = before.grad is not None and (is_text or train_vision)
        change = (before - tuned[key]).detach() * 10
        if name.startswith("gemma4") and "embed_tokens" in key:  # its padding is a letter here
            change[3] = before.grad[3] = 0
        assert_close(change, before.grad if learns else 0, 2e-4)
    assert not model.vision_tower.trainable_weights


@pytest.mark.further
def test_every_layout_of_images_gives_the_same_run(tmp_path, monkeypatch):
    import pyarrow.parquet

    def run(name, data, **options):
        return losses_of(fresh_vision("idefics3"), data, tmp_path / name, lora_rank=2, **options)

    def jsonl(name, rows):
        lines = (json.dumps(row, ensure_ascii=False) for row in rows)
        (folder / name).write_text("\r\n".join(lines), encoding="utf-8-sig")
        return folder / name

    (folder := tmp_path / "자료" / "사진").mkdir(parents=True)
    names = [f"사진/{n}.png" for n in range(3)]
    for name, image in zip(names, IMAGES, strict=True):
        (folder.parent / name).write_bytes(png(image))
    folder, wanted = folder.parent, run("arrays", rows_with(IMAGES))
    assert run("others", rows_with(IMAGES[::-1])) != wanted
    pairs = [{"prompt": f"Is it {n}?", "completion": f"No, {n + 1}."} for n in range(3)]
    empty = json.loads(json.dumps(rows_with([None] * 3)).replace(', "image": null', ""))
    turns = [[("human", f"<image>{p['prompt']}"), ("gpt", p["completion"])] for p in pairs]
    llava = [
        {"image": name, "conversations": [{"from": who, "value": text} for who, text in own]}
        for name, own in zip(names, turns, strict=True)
    ]
    stored = [
        row | {"images": [{"bytes": png(i), "path": None}]}
        for row, i in zip(empty, IMAGES, strict=True)
    ]
    for row in stored:  # a column has one type
        row["messages"] = [m | {"content": as_parts(m["content"])} for m in row["messages"]]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(stored), tmp_path / "rows.parquet")
    layouts = [
        jsonl("parts.jsonl", rows_with(names)),
        jsonl("windows.jsonl", rows_with([name.replace("/", "\\") for name in names])),
        jsonl("column.jsonl", [r | {"images": [n]} for r, n in zip(empty, names, strict=True)]),
        jsonl("llava.jsonl", llava),
        tmp_path / "rows.parquet",
        [p | {"image": Image.fromarray(i)} for p, i in zip(pairs, IMAGES, strict=True)],
    ]
    for number, data in enumerate(layouts):
        assert run(f"run {number}", data) == wanted, data
    for name in ("windows.jsonl", "column.jsonl", "llava.jsonl"):
        (folder / name).unlink()
    assert run("folder", folder) == wanted
    monkeypatch.chdir(folder)
    renamed = [pair | {"photo": name} for pair, name in zip(pairs, names, strict=True)]
    assert run("renamed", renamed, columns={"image": "photo"}) == wanted


@pytest.mark.further
@pytest.mark.parametrize("options", [{}, {"quantize": "q8"}, {"train_vision": True}], ids=str)
def test_lora_learns_to_tell_images_apart(options, tmp_path):
    quantize, colours = options.get("quantize"), {"red": [255, 0, 0], "sky": [0, 99, 255]}
    asked = {k: asking("Hue?", np.full((16, 16, 3), v, "uint8")) for k, v in colours.items()}
    rows = [answered(messages, name) for name, messages in asked.items()]
    model = fresh_vision("qwen3_vl", quantize=quantize)
    run = RUN | {"steps": 80, "lora_rank": 8, "train_vision": "train_vision" in options}
    keras_llm.finetune(model, rows, tmp_path, **run)
    (base := fresh_vision("qwen3_vl", quantize=quantize)).load_adapter(tmp_path / "adapter")
    for tuned in (model, base, keras_llm.from_pretrained(tmp_path)):
        assert [r.strip() for r in tuned.chat([*asked.values()], max_new_tokens=6)] == [*asked]
    assert any("visual" in key for key in tensors_of(tmp_path / "adapter")) == run["train_vision"]


@pytest.mark.further("jax")
def test_a_stopped_run_resumes_unless_an_image_has_changed(tmp_path):
    def stop(batch, logs):
        if batch == 2:
            raise KeyboardInterrupt

    files = [tmp_path / f"{n}.png" for n in range(3)]
    for file, image in zip(files, IMAGES, strict=True):
        file.write_bytes(png(image))
    rows, run = rows_with(files), RUN | {"steps": 4, "eval_every": 2, "train_vision": True}
    keras_llm.finetune(FOLDER / "smolvlm", rows, tmp_path / "whole", **run)
    with pytest.raises(KeyboardInterrupt):
        stopper = keras.callbacks.LambdaCallback(on_train_batch_end=stop)
        keras_llm.finetune(FOLDER / "smolvlm", rows, tmp_path / "cut", callbacks=[stopper], **run)
    files[0].write_bytes(png(PICTURES[0][:20, :28]))
    with pytest.raises(ValueError, match="data differs"):
        keras_llm.finetune(FOLDER / "smolvlm", rows, tmp_path / "cut", resume=True, **run)
    files[0].write_bytes(png(IMAGES[0]))
    keras_llm.finetune(FOLDER / "smolvlm", rows, tmp_path / "cut", resume=True, **run)
    for name, tensor in tensors_of(tmp_path / "whole").items():
        assert np.array_equal(tensors_of(tmp_path / "cut")[name], tensor), name


@pytest.mark.further
def test_dpo_prefers_by_the_image(tmp_path):
    def said(text):
        return [{"role": "assistant", "content": text}]

    prompts, model = [asking("Which?", image) for image in IMAGES[:2]], fresh_vision("gemma3")
    rows = [
        {"prompt": prompt, "chosen": said(good), "rejected": said(bad)}
        for prompt, (good, bad) in zip(prompts, ["ab", "ba"], strict=True)
    ]
    losses = losses_of(model, rows, tmp_path, keras_llm.dpo, steps=20, beta=1.0, lora_rank=4)
    assert losses[0] == pytest.approx(np.log(2), abs=1e-4) and losses[-1] < 0.3


@pytest.mark.further
def test_a_row_is_never_cut_within_an_image(tmp_path):
    rows = [answered([*answered(HELLO, "Hello.")["messages"], *asking("Is it?", IMAGES[0])], "No.")]
    with pytest.warns(UserWarning, match="cut"):
        cut = losses_of(fresh_vision("gemma3"), rows, tmp_path / "cut", context=50)
    assert_close(
        cut, losses_of(fresh_vision("gemma3"), [answered(HELLO, "Hello.")], tmp_path / "b")
    )


@pytest.mark.further
def test_refusals_name_the_row(tmp_path):
    def refuses(model, rows, message, **options):
        with pytest.raises(ValueError, match=message):
            keras_llm.finetune(model, rows, **RUN | options)

    model, good = fresh_vision("gemma3"), rows_with(IMAGES)[0]
    refuses(model, [good, *rows_with([tmp_path / "gone.png"])], r"Row 1.*gone\.png")
    refuses(model, [good, *rows_with([b"no"])], "Row 1.*damaged")
    refuses(model, rows_with([None]), "Row 0.*more image parts")
    refuses(model, [answered([{"role": "user", "content": [{"type": "audio"}]}], "No")], "audio")
    refuses(
        model, [answered(HELLO, asking("Here", IMAGES[0])[0]["content"])], "reply with an image"
    )
    refuses(
        model, [answered(HELLO, "Hi")], "train_vision needs rows with images", train_vision=True
    )
    refuses(fresh_model("llama"), [good], "Row 0.*vision tower")
    assert (
        backend.to_numpy(model(HELLO)).tolist()
        == backend.to_numpy(fresh_vision("gemma3")(HELLO)).tolist()
    )


@pytest.mark.further
def test_the_command_shows_and_trains(command, tmp_path):
    (tmp_path / "a.png").write_bytes(png(IMAGES[0]))
    (data := tmp_path / "rows.jsonl").write_text(json.dumps(rows_with(["a.png"])[0]))
    arguments = ("finetune", FOLDER / "gemma3", "--data", data, "--lora-rank", 2, "--train-vision")
    code, out, _ = command(*arguments, "--dry-run")
    assert code == 0 and "No, 1." in out and "<image_soft_token> x 16" in out
    assert command(*arguments, "--steps", 1, "--output", tmp_path / "out")[0] == 0
    assert any("vision_tower" in key for key in tensors_of(tmp_path / "out/adapter"))
