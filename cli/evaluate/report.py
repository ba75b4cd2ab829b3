"""Sums up a run: as JSON, and from that in words."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from textwrap import indent
from typing import Any

from nightdesk.cli.evaluate.play import Result
from nightdesk.cli.evaluate.players import BASELINES
from nightdesk.cli.evaluate.scene import load
from nightdesk.router.decide.loop import CONTEXT_TOKENS
from nightdesk.shared.model.context import ChatMessage
from nightdesk.shared.model.provider import Provider

Json = dict[str, Any]

ENOUGH, ENOUGH_OF_A_KIND = 0.9, 0.75
_FEWEST = 10  # scenes, with which to rule a model out
_Z = 1.96  # for 95%
_TITLES = {"router": "the Router", "watchdog": "the judge"}


def wilson(right: int, total: int) -> tuple[float, float]:
    """Return the 95% Wilson interval of a share."""
    middle = right + _Z**2 / 2
    spread = _Z * math.sqrt(right * (total - right) / total + _Z**2 / 4)
    return max(0, (middle - spread) / (total + _Z**2)), min(1, (middle + spread) / (total + _Z**2))


def summary(role: str, provider: Provider, results: Sequence[Result], *, complete: bool, picked: bool) -> Json:
    """`picked` is whether the scenes were chosen by name or kind."""
    kinds = {kind: _score(role, [r for r in results if r.scene.kind == kind]) for kind in _kinds(results)}
    found = {"role": role, "model": provider.name, **_score(role, results), "kinds": kinds}
    verdict = _is_good_enough(found, whole=len(results) == len(load(role)), fair=complete and not picked)
    found |= {"complete": complete, "good_enough": verdict}
    return found | _cost(role, provider, results) | {"results": [_result(result) for result in results]}


def _kinds(results: Sequence[Result]) -> list[str]:
    return list(dict.fromkeys(result.scene.kind for result in results))


def _score(role: str, results: Sequence[Result]) -> Json:
    right, total = sum(result.passed for result in results), len(results)
    baselines = {name: sum(result.baselines[name] for result in results) / total for name in BASELINES[role]}
    score = {"score": right / total, "scenes": total, "right": right}
    return score | {"interval": wilson(right, total), "baselines": baselines}


def _is_good_enough(found: Json, *, whole: bool, fair: bool) -> bool | None:
    """Return the verdict. A `fair` draw of the scenes can only rule a model out, by an interval wholly too low."""
    bars = [(found, ENOUGH), *((kind, ENOUGH_OF_A_KIND) for kind in found["kinds"].values())]
    if whole:
        return all(each["score"] >= bar for each, bar in bars)
    too_low = any(each["interval"][1] < bar for each, bar in bars)
    return False if too_low and fair and found["scenes"] >= _FEWEST else None


def _cost(role: str, provider: Provider, results: Sequence[Result]) -> Json:
    usage = sum((result.bill.usage for result in results), Counter[str]())
    tokens = {way: usage[f"{way}_tokens"] for way in ("input", "cached", "output")}
    usd, calls = sum(result.bill.cost_usd for result in results), sum(result.calls for result in results)
    scale = 1000 / sum(len(result.scene.new) or 1 for result in results)
    found: Json = {"calls": calls, "tokens": tokens, "usd": usd or None}
    found["per_thousand"] = {"tokens": round((tokens["input"] + tokens["output"]) * scale), "usd": usd * scale or None}
    if role != "router":
        return found
    sifted = sum((result.sift_bill.usage for result in results), Counter[str]())
    sifts, sift_usd = sum(r.sift_calls for r in results), sum(r.sift_bill.cost_usd for r in results)
    found["sift"] = {
        "calls": sifts,
        "tokens": sifted["input_tokens"] + sifted["output_tokens"],
        "usd": sift_usd or None,
    }
    if usd:
        window = provider.context_tokens or min(provider.known_context_tokens, CONTEXT_TOKENS)
        read = (calls - sifts) * window + sifted["input_tokens"]
        most = read * provider.prices[0] + tokens["output"] * provider.prices[1]
        found["per_thousand"] |= {"usd_at_full_context": most * scale or None}
    return found


def _result(result: Result) -> Json:
    scene = result.scene
    about = {"scene": scene.name, "language": scene.language, "held_out": scene.held_out, "passed": result.passed}
    judged = {"faults": result.faults, "wanted": result.wanted, "why": scene.why}
    return about | judged | {"saw": [line for message in result.saw for line in _lines(message)], "did": result.did}


def _lines(message: ChatMessage) -> Iterator[str]:
    if text := message["content"]:
        yield from (f"{'' if message['role'] == 'user' else '-> '}{line}" for line in str(text).split("\n"))
    for call in message.get("tool_calls") or []:
        yield f"{call['function']['name']}({call['function']['arguments']})"


def in_words(found: Json) -> Iterator[str]:
    """Yield each miss, and then the totals, which so stay on the screen."""
    for result in (result for result in found["results"] if not result["passed"]):
        yield f"Missed {result['scene']}: {'; '.join(result['faults'])}"
        for title, lines in (
            ("Saw", result["saw"]),
            ("Did", result["did"]),
            ("Wanted", [*result["wanted"], result["why"]]),
        ):
            yield f"  {title}:\n" + indent("\n".join(lines), "    ")
        yield ""
    yield f"{found['model']} as {_TITLES[found['role']]}, on {found['scenes']} model-labelled scenes\n"
    yield f"{'Kind':12}{'Right':>9}{'Score':>7}{'95% interval':>15}  {'  '.join(found['baselines'])}"
    for kind, each in [*found["kinds"].items(), ("all", found)]:
        right, interval = f"{each['right']}/{each['scenes']}", "{:.0%} to {:.0%}".format(*each["interval"])
        baselines = "  ".join(f"{share:>{len(name)}.0%}" for name, share in each["baselines"].items())
        yield f"{kind:12}{right:>9}{each['score']:>7.0%}{interval:>15}  {baselines}"
    yield ""
    yield from _cost_in_words(found)
    yield ""
    verdicts = {True: "Good enough", False: "Not good enough", None: "Too few scenes to say if it is good enough"}
    bar = f"{ENOUGH:.0%} of all the scenes, and {ENOUGH_OF_A_KIND:.0%} of each kind"
    yield f"{verdicts[found['good_enough']]} to be {_TITLES[found['role']]}. That takes {bar}."


def _cost_in_words(found: Json) -> Iterator[str]:
    tokens, each = found["tokens"], found["per_thousand"]
    if not tokens["input"]:
        yield f"Calls: {found['calls']:,}. The server counted no tokens, so the price is unknown."
        return
    price = f"${found['usd']:.4f}" if found["usd"] else "unknown"
    read = f"{tokens['input']:,} in ({tokens['cached']:,} cached), {tokens['output']:,} out"
    yield f"Calls: {found['calls']:,}. Tokens: {read}. Price: {price}."
    if (sift := found.get("sift")) and sift["calls"]:
        price = f", ${sift['usd']:.4f}" if sift["usd"] else ""
        yield f"The sift's share of that: {sift['calls']:,} of the calls, {sift['tokens']:,} tokens{price}."
    what = "messages like these" if found["role"] == "router" else "judgements like these"
    yield f"A thousand {what} take {each['tokens']:,} tokens" + (f", or ${each['usd']:,.2f}." if each["usd"] else ".")
    if most := each.get("usd_at_full_context"):
        yield f"A busy Router also reads its history. With a full context and no cache, they would cost ${most:,.2f}."
    if not found["usd"]:
        yield "For a price, set input_cost_per_token and output_cost_per_token in the model's options."
