from jkv.frontend.stats import combine_stats


def stats(generated, per_step, drafted, accepted):
    return {
        "generated_tokens": generated,
        "tokens_per_step": per_step,
        "drafted_tokens": drafted,
        "accepted_tokens": accepted,
        "acceptance_rate": accepted / (drafted or 1),
        "kv_bytes_per_token": 100,
    }


def test_replicas_add_up_to_one_engine_that_did_all_their_work():
    assert combine_stats([stats(30, 3, 40, 20), stats(0, 0, 0, 0), stats(10, 1, 10, 0)]) == stats(
        40, 2, 50, 20
    )
