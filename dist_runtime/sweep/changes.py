"""`resume --set`: a run with some of its overrides changed."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import yaml
from msgspec.structs import replace

from dist_runtime.errors import UsageError
from dist_runtime.record.plan import Run
from dist_runtime.sweep import overrides
from dist_runtime.system.words import did_you_mean


def changed(run: Run, changes: Sequence[str], output_dir: Path) -> Run:
    """The run with these overrides in place of its own. Raises UsageError for one that could not work."""
    texts = list(run.overrides)
    for text in changes:
        override, key = overrides.parse(text), overrides.key_of(text)
        if override.is_sweep_override() or override.is_hydra_override():
            raise UsageError(
                f"--set cannot take {text}. Give one value for a key of the app's own. A launcher key goes "
                "without --set, and more values go to the app's command with hydra.launcher.extend=true."
            )
        places = [place for place, each in enumerate(texts) if overrides.key_of(each) == key]
        if text.startswith("~") or not places:
            _check_known(text, key, output_dir)
            was_added = any(_only_adds(texts[place]) for place in places)
            texts = [each for place, each in enumerate(texts) if place not in places]
            texts += [] if was_added else [text]
        else:  # a key that the run has added must be added still
            texts[places[-1]] = texts[places[-1]].partition(key)[0].lstrip("~") + text.lstrip("+")
    return replace(run, overrides=texts, changes=[*run.changes, *changes])


def _only_adds(text: str) -> bool:
    """Whether Hydra refuses the override if the key is there."""
    return text.startswith("+") and not text.startswith("++")


def _check_known(text: str, key: str, output_dir: Path) -> None:
    """Refuse to set a key that the config lacks, or to add one that it has. Hydra would fail the run."""
    try:
        config, hydra = (
            yaml.safe_load((output_dir / ".hydra" / name).read_bytes())
            for name in ("config.yaml", "hydra.yaml")
        )
        known = {**dict(_items(config)), **hydra["hydra"]["runtime"]["choices"]}
    except (OSError, yaml.YAMLError, LookupError, TypeError):  # it has not started, or keeps no copy
        return
    is_merged = isinstance(overrides.parse(text).value(), dict | list)
    if _only_adds(text) and known.get(key) not in (None, "???") and not is_merged:
        raise UsageError(f"The run's config has {key} already. To change it, write --set {key}=VALUE.")
    if key not in known and not text.startswith("+"):
        guess = did_you_mean(key, known)
        raise UsageError(f"The run's config has no {key}. {guess}To add a key, write --set +{key}=VALUE.")


def _items(node: Any, prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in (
        node.items() if isinstance(node, dict) else enumerate(node) if isinstance(node, list) else ()
    ):
        yield f"{prefix}{key}", value
        yield from _items(value, f"{prefix}{key}.")
