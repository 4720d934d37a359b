"""The command line and the evaluation harness, on a tiny model in a folder."""

import json
import math
import re
import shutil
import socket
import weakref
from functools import wraps

import pytest
import torch
from helpers import DEVICE, PROSE, error, python, random_tokens, tiny_model
from tokenizers import ByteLevelBPETokenizer
from transformers import DynamicCache, LlamaForCausalLM, PreTrainedTokenizerFast

from turboquant_hf import Recipe, TurboQuantCache
from turboquant_hf.cli import main
from turboquant_hf.eval import bench_models, feeding, haystacks, inputs, needle, perplexity
from turboquant_hf.eval.runs import markdown
from turboquant_hf.hf import running

pytestmark = pytest.mark.filterwarnings("error:`past_key_values` is deprecated")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder, trainer = tmp_path_factory.mktemp("model"), ByteLevelBPETokenizer()
    trainer.train_from_iterator([PROSE], vocab_size=512, special_tokens=["<eos>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=trainer._tokenizer, eos_token="<eos>").save_pretrained(folder)
    tiny_model(vocab_size=512).save_pretrained(folder)
    (folder / "text.txt").write_text(PROSE, encoding="utf-8")
    return folder


def arguments(folder, output, *extra):
    base = [
        "perplexity",
        "--model",
        folder,
        "--text",
        folder / "text.txt",
        "--context",
        600,
        "--prefill",
        448,
        "--windows",
        2,
    ]
    return [str(word) for word in (*base, "--output", output, *extra)]


def results(output):
    return {row["cache"]: row for row in json.loads((output / "results.json").read_text())}


def test_perplexity_writes_its_folder_and_exact_is_the_models_own_loss(folder, tmp_path):
    main(arguments(folder, tmp_path, "--cache", "default", "--cache", "compact"))
    rows = results(tmp_path)
    config, tokenizer = inputs.open_model(str(folder), 600)
    windows = inputs.token_windows(tokenizer, PROSE, 600, 2)
    labels = windows.clone()
    labels[:, :449] = -100
    loss = inputs.load_model(str(folder), config, "float32", "cpu")(windows, labels=labels).loss
    assert rows["exact"]["perplexity"] == pytest.approx(math.exp(loss), rel=1e-4)
    assert 0 == rows["exact"]["kl_mean"] < rows["default"]["kl_mean"] < rows["compact"]["kl_mean"]
    assert rows["exact"]["bytes"] > rows["default"]["bytes"] > rows["compact"]["bytes"]
    assert rows["exact"]["bits_per_value"] == 32 and rows["default"]["packed_share"] > 0.8
    written = {path.name for path in tmp_path.iterdir()}
    assert written == {
        "settings.json",
        "predictions",
        "results.json",
        "results.md",
        "kl_against_bytes.png",
        "kl_by_position.png",
    }


def test_a_cache_of_zeros_ruins_every_metric(smollm, request):
    model, tokenizer = smollm
    sample = haystacks.make_sample(tokenizer, "single", 700, 0.3, "zeros")
    window = torch.tensor(sample.tokens + tokenizer(f" {sample.answers[0]}. {PROSE[:60]}").input_ids)
    repeated = torch.tensor(tokenizer(PROSE[:1200]).input_ids * 2)
    # Nothing is pinned, so all that is older than the window is packed.
    recipe = Recipe(pinned=0)

    def measure():
        caches = {"exact": DynamicCache(config=model.config), "ours": TurboQuantCache(model.config, recipe)}
        scores = feeding.score_window(model, repeated, caches, len(repeated) - 64, 16)["ours"]
        prompt = window[None, : len(sample.tokens)].to(DEVICE)
        text = needle.answer(model, tokenizer, prompt, TurboQuantCache(model.config, recipe), 1)
        return {name: sum(values) / len(values) for name, values in scores.items()}, sample.answers[0] in text

    working, found = measure()
    request.getfixturevalue("stores_zeros")
    ruined, still_found = measure()
    assert found and not still_found
    assert (
        ruined["nll"] > working["nll"] + 2
        and ruined["kl"] > 2 > 10 * working["kl"]
        and ruined["agrees"] < 0.5 < working["agrees"]
    )


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("llama", {"attention": "eager"}), ("mistral", {"sliding_window": 300})]
)
def test_a_shared_prompt_fills_a_cache_as_the_model_would(family, options):
    model, tokens = tiny_model(family, **options), random_tokens(1, 700)
    for make in (lambda: TurboQuantCache(model.config), lambda: DynamicCache(config=model.config)):
        direct, replayed = make(), feeding.Prompt(model, tokens[:, :600]).fill(make())
        running.forward(model, tokens[:, :600], direct)
        assert error(*(running.forward(model, tokens[:, 600:], each) for each in (direct, replayed))) < 1e-5


def test_steps_match_single_tokens_and_no_logits_are_kept():
    model, window, alive, means = tiny_model(), random_tokens(1, 700)[0], [], []

    def watch(module, args, logits):
        alive[:] = [reference for reference in alive if reference() is not None] + [weakref.ref(logits)]
        assert len(alive) <= 6

    model.lm_head.register_forward_hook(watch)
    for step in (1, feeding.STEP):
        caches = {"exact": DynamicCache(config=model.config), "ours": TurboQuantCache(model.config)}
        means.append(sum(feeding.score_window(model, window, caches, 400, step)["ours"]["kl"]))
    assert means[1] == pytest.approx(means[0], rel=0.1)


def test_resuming_and_refusing_other_settings(folder, tmp_path, monkeypatch):
    main(arguments(folder, tmp_path))
    whole, calls = results(tmp_path), []
    (tmp_path / "predictions" / "00001.json").unlink()
    monkeypatch.setattr(perplexity, "score_window", lambda *args: calls.append(1) or feeding.score_window(*args))
    main(arguments(folder, tmp_path))
    assert results(tmp_path) == whole and len(calls) == 1
    with pytest.raises(SystemExit, match=r"other settings \(caches\)"):
        main(arguments(folder, tmp_path, "--cache", "compact"))
    assert results(tmp_path) == whole


def test_a_failed_run_keeps_its_work_and_blocks_no_other(folder, tmp_path, monkeypatch):
    allowed = [True]

    def score(*args):
        if not allowed:
            raise OSError("out of memory")
        allowed.pop()
        return feeding.score_window(*args)

    monkeypatch.setattr(perplexity, "score_window", score)
    with pytest.raises(SystemExit, match="out of memory"):
        main(arguments(folder, tmp_path))
    kept = {path: path.read_bytes() for path in tmp_path.rglob("*.json")}
    with pytest.raises(SystemExit, match="nonsense"):
        main(arguments(folder, tmp_path, "--attention", "nonsense"))
    shutil.copytree(tmp_path, tmp_path.with_name("copy"))
    allowed += [True] * 3
    main(arguments(folder, tmp_path, "--cache", "compact"))
    assert set(results(tmp_path)) == {"exact", "compact"}
    assert len(kept) == 2 and all(path.read_bytes() == data for path, data in kept.items())
    main(arguments(folder, tmp_path.with_name("copy")))  # only one more window is allowed
    assert results(tmp_path.with_name("copy"))["auto"]["tokens"] == results(tmp_path)["compact"]["tokens"]


@pytest.mark.parametrize("name", ["settings.json", "results.md", "predictions/00000.json"])
def test_a_folder_with_someone_elses_files_is_refused(folder, tmp_path, name):
    (file := tmp_path / name).parent.mkdir(exist_ok=True)
    file.write_text("[1]")
    with pytest.raises(SystemExit, match="did not write"):
        main(arguments(folder, tmp_path))
    assert [(path, path.read_text()) for path in tmp_path.rglob("*.*")] == [(file, "[1]")]


@pytest.fixture
def discards_its_cache(monkeypatch):
    """Sabotage: past 500 tokens the model swaps in a cache of its own, whatever it was given."""
    forward = LlamaForCausalLM.forward

    @wraps(forward)
    def sabotaged(self, input_ids, **kwargs):
        cache = kwargs.get(running.CACHE_KEYWORD)
        if cache is not None and cache.get_seq_length() <= 500 < cache.get_seq_length() + input_ids.shape[1]:
            kwargs[running.CACHE_KEYWORD] = DynamicCache(config=self.config)
        return forward(self, input_ids, **kwargs)

    monkeypatch.setattr(LlamaForCausalLM, "forward", sabotaged)


@pytest.mark.parametrize(
    "command",
    [
        "perplexity --text text.txt --context 600 --output {}",
        "tune --text text.txt --context 512 --ratio 4 --output {}",
        "needle --lengths 600 --output {}",
        "demo --tokens 520",  # the prompt is under 500 tokens, and the answer crosses them
    ],
    ids=lambda command: command.split()[0],
)
def test_a_model_that_discards_its_cache_gets_no_score(folder, tmp_path, monkeypatch, discards_its_cache, command):
    monkeypatch.chdir(folder)
    with pytest.raises(SystemExit, match=r"LlamaForCausalLM ran without the \w+Cache that it was given"):
        main([*(word.format(tmp_path / "out") for word in command.split()), "--model", "."])
    assert not (tmp_path / "out").is_file() and not list(tmp_path.rglob("results.*"))


def test_nor_does_it_in_the_benchmark_or_lm_evaluation_harness(folder, tmp_path, monkeypatch, discards_its_cache):
    monkeypatch.setitem(bench_models.SHAPES, bench_models.shape_for(torch.device(DEVICE)), (32, 32, 1, 1, 1, 32, 64))
    monkeypatch.setattr(bench_models, "_made_once", bench_models._made_once.__wrapped__)
    (_, entries), *_ = bench_models.cases("prefill", torch.device(DEVICE), quick=True)
    with pytest.raises(ValueError, match="ran without the TurboQuantCache"):
        entries()[-1].prepare()()
    pytest.importorskip("lm_eval")
    from lm_eval.api.instance import Instance

    from turboquant_hf.eval.harness import TurboQuantLM

    model = TurboQuantLM(str(folder), device=DEVICE)
    for kind, second in (("loglikelihood", " the"), ("generate_until", {"max_gen_toks": 4, "until": ["<eos>"]})):
        with pytest.raises(ValueError, match="ran without the TurboQuantCache"):
            getattr(model, kind)([Instance(kind, {}, (PROSE[:2000], second), 0)])


@pytest.mark.skipif(DEVICE != "cpu", reason="the choice of dtype that it checks is a CPU's")
@pytest.mark.parametrize(("native", "dtype", "size"), [(False, "float32", 4), (True, "bfloat16", 2)])
def test_the_demo_says_what_it_ran_and_compared(folder, tmp_path, monkeypatch, capsys, native, dtype, size):
    shutil.copytree(folder, tmp_path, dirs_exist_ok=True)
    tiny_model(vocab_size=512, dtype=torch.bfloat16, use_cache=False).save_pretrained(tmp_path)
    monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": native})
    main(["demo", "--model", str(tmp_path), "--tokens", "900"])
    printed, progress = capsys.readouterr()
    tokens = int(re.search(r"reads (\d+) tokens", printed)[1]) + 23
    plain, ours = (int(cell.replace(",", "")) for cell in re.findall(r"([\d,]+) +[\d.]+$", printed, re.MULTILINE))
    assert plain == tokens * 2 * 2 * 2 * 32 * size
    assert f"DynamicCache in {dtype} on cpu: {plain / ours:.1f}x smaller" in printed
    assert re.search(rf"in bfloat16.*: {plain * 2 / size / ours:.1f}x smaller", printed)
    assert re.search("the fused kernels.* in 2 of 2 layers", printed)
    assert f"Loading {tmp_path}" in progress and re.findall(r"Cache: (\w+)", progress) == ["reading", "answering"] * 2


@pytest.mark.skipif(DEVICE != "cpu", reason="two CPU processes stand in for two devices")
def test_two_processes_give_the_same_results(folder, tmp_path):
    main(arguments(folder, tmp_path / "one"))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", port]
    output = python(*launcher, "-m", "turboquant_hf", *arguments(folder, tmp_path / "two"))
    assert output.count("written to") == 1
    one, two = (results(tmp_path / name)["auto"] for name in ("one", "two"))
    assert all(two[key] == pytest.approx(one[key], rel=1e-3) for key in ("perplexity", "kl_mean", "bytes"))


@pytest.mark.parametrize(
    ("extra", "cause"),
    [
        (["--text", "absent.txt"], "no such file: absent.txt"),
        (["--windows", 500], "fewer --windows"),
        (["--context", 5000], "beyond this model's 4096"),
        (["--prefill", 599], "must leave a token"),
        (["--cache", "int3"], "unknown cache 'int3'"),
        (["--cache", "hqq-4"], r"needs hqq: install .*\[baselines\]"),
    ],
)
def test_bad_input_is_one_line_before_any_work(folder, tmp_path, monkeypatch, extra, cause):
    monkeypatch.setattr(inputs, "find_spec", lambda name: None)
    with pytest.raises(SystemExit, match=cause) as raised:
        main(arguments(folder, tmp_path / "out", *extra))
    assert "\n" not in str(raised.value) and not (tmp_path / "out").exists()


def test_names_in_tables_stay_text():
    assert markdown([{"cache": "a|b\n<i>*"}]).splitlines()[2].strip("| ") == r"a\|b \<i\>\*"


@pytest.mark.parametrize("task", haystacks.TASKS)
def test_haystacks(smollm, task):
    tokenizer = smollm[1]
    sample = haystacks.make_sample(tokenizer, task, 1500, 0.5, "seed")
    assert (
        sample
        == haystacks.make_sample(tokenizer, task, 1500, 0.5, "seed")
        != haystacks.make_sample(tokenizer, task, 1500, 0.5, "other")
    )
    haystack, question = (
        tokenizer.decode(part)
        for part in (sample.tokens[: sample.question_start], sample.tokens[sample.question_start :])
    )
    assert 1480 < len(sample.tokens) <= 1500 and question.startswith("Wh") and "<|im_start|>assistant" in question
    assert all(answer in haystack and answer not in question for answer in sample.answers)
    assert haystack.index(sample.answers[0]) / len(haystack) == pytest.approx(0.5, abs=0.1)


@pytest.mark.parametrize("mode", [[], ["--question-after"]])
def test_needle_writes_its_folder(folder, tmp_path, mode):
    grid = ["--lengths", "600", "800", "--depths", "0", "1", "--samples", "1", "--task", "multi-value"]
    main(["needle", "--model", str(folder), "--cache", "default", "--output", str(tmp_path), *grid, *mode])
    row = results(tmp_path)["default"]
    assert (
        row["answers"] == 12
        and row["packed_share"] > 0.6
        and row["low"] <= row["score"] == row["exact_score"] < row["high"]
    )
    assert (tmp_path / "needle.png").stat().st_size > 5000


@pytest.mark.parametrize("goal", [("--ratio", "4"), ("--max-kl", "0.001")])
def test_tune_writes_a_recipe_that_meets_its_goal(folder, tmp_path, goal):
    command = [
        "tune",
        "--model",
        str(folder),
        "--text",
        str(folder / "text.txt"),
        "--context",
        "768",
        "--output",
        str(tmp_path / "r.yaml"),
        *goal,
    ]
    main(command)
    if goal[0] == "--ratio":
        cache, vectors = (
            TurboQuantCache(tiny_model().config, tmp_path / "r.yaml"),
            torch.randn(1, 2, 32768, 32).bfloat16(),
        )
        for index in range(2):
            cache.update(vectors, vectors, index)
        assert 4 <= 4 * vectors.nbytes / cache.nbytes < 4.4
    else:
        main(arguments(folder, tmp_path / "run", "--cache", tmp_path / "r.yaml"))
        assert 1e-4 < results(tmp_path / "run")[str(tmp_path / "r.yaml")]["kl_mean"] < 0.001
    with pytest.raises(SystemExit, match="--output that is new"):
        main(command)


def test_lm_evaluation_harness_reads_the_cache(folder, tmp_path, request):
    lm_eval = pytest.importorskip("lm_eval")
    from lm_eval.tasks import TaskManager

    from turboquant_hf.eval.harness import TurboQuantLM

    rows = [{"context": PROSE[at - 1500 : at], "target": PROSE[at : at + 60]} for at in range(1500, 9000, 1500)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    common = {
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(tmp_path / "rows.jsonl")}},
        "test_split": "test",
    }
    common |= {"doc_to_text": "context", "doc_to_target": "target"}
    kinds = {"loglikelihood": {}, "generate_until": {"generation_kwargs": {"max_gen_toks": 8, "until": ["<eos>"]}}}
    for kind, own in kinds.items():
        (tmp_path / f"{kind}.yaml").write_text(json.dumps({"task": kind, "output_type": kind, **common, **own}))

    def responses(cache):
        model, tasks = (
            TurboQuantLM(str(folder), cache, device=DEVICE),
            TaskManager(include_path=str(tmp_path), include_defaults=False),
        )
        samples = lm_eval.simple_evaluate(model, tasks=list(kinds), task_manager=tasks, bootstrap_iters=0)["samples"]
        likelihoods, texts = ([row["resps"][0][0] for row in samples[kind]] for kind in kinds)
        return torch.tensor([likelihood for likelihood, _ in likelihoods]), texts

    (fine := tmp_path / "fine.yml").write_text("{key_bits: 8, value_bits: 8}")
    exact, ours = responses("exact"), responses(fine)
    request.getfixturevalue("stores_zeros")
    ruined = responses(fine)
    assert 0 < 3 * error(ours[0], exact[0]) < error(ruined[0], exact[0]) and ruined[1] != ours[1]


def test_selftest_and_bench(folder, tmp_path, capsys):
    main(["selftest"])
    main(["bench", "--suite", "attention", "--only", "1024 tokens", "--quick", "--output", str(tmp_path)])
    printed = capsys.readouterr().out
    assert "agree with the reference" in printed and "inner_product_bias" in printed
    rows = json.loads((tmp_path / "results.json").read_text())
    assert rows[-1]["speedup"] == pytest.approx(min(row["ms"] for row in rows[:-1]) / rows[-1]["ms"])


def test_retrieval_scores_the_answers_alone_and_sizes_are_in_bf16_terms(folder, tmp_path):
    main(arguments(folder, tmp_path, "--retrieval", "--context", 1024, "--prefill", 896, "--cache", "extreme"))
    rows, (config, tokenizer) = results(tmp_path), inputs.open_model(str(folder), 1024)
    window = inputs.token_windows(tokenizer, PROSE, 1024, 1)[0].tolist()
    tokens, is_answer = map(torch.tensor, haystacks.with_questions(tokenizer, window, 896, 0))
    numbers = tokenizer.decode(tokens[is_answer]).split()
    assert len(numbers) > 1 and all(tokenizer.decode(tokens[:640]).count(f" is {x}") for x in numbers)
    assert is_answer.sum() < rows["extreme"]["tokens"] < 3 * is_answer.sum()
    assert 0 < rows["extreme"]["kl_se"] < rows["extreme"]["kl_mean"]
    assert rows["exact"]["smaller_here"] == rows["exact"]["smaller_at_32768"] == pytest.approx(1, rel=1e-3)

    for column, chunks in (("smaller_here", [896, *[8] * 15, 7]), ("smaller_at_32768", [1024] * 32)):
        cache, vectors = TurboQuantCache(config, "extreme"), torch.randn(1, 2, sum(chunks), 32).bfloat16()
        for part in vectors.split(chunks, 2):
            cache.update(part, part, 0)
        assert rows["extreme"][column] == pytest.approx(2 * vectors.nbytes / cache.nbytes, rel=0.06)
