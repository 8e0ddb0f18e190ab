import json

import numpy as np

from jkv.cli import build_app
from tests import tiny


def test_eval_reports_the_dense_models_perplexity(tiny_llama, tmp_path, capsys):
    text = "The tide went out, and the boats lay on the sand. " * 3
    (tmp_path / "text.txt").write_text(text)
    argv = f"eval {tiny_llama} --text {tmp_path}/text.txt --context 60 --windows 2 --json --dtype float32"
    argv = [*argv.split(), "--max-num-batched-tokens", "16", "--max-num-seqs", "4"]
    command, arguments, _ = build_app(argv).parse_args(argv)
    command(*arguments.args, **arguments.kwargs)
    windows = np.frombuffer(text.encode()[:120], np.uint8).reshape(2, 60)
    losses = [-tiny.dense_logprobs(tiny_llama, window)[np.arange(59), window[1:]] for window in windows]
    report = json.loads(capsys.readouterr().out)
    np.testing.assert_allclose(report["perplexity"], np.exp(np.mean(losses)), rtol=1e-4)
    assert (report["tokens"], report["windows"]) == (118, 2)
