"""A check's outcome, as a verdict of a few lines or as JSON."""

import json
from dataclasses import dataclass, field
from typing import Any

from longcat_ascend.accuracy.findings import BLOCKS, END_TO_END, LEVELS, OPS, Finding
from longcat_ascend.accuracy.prompts import Prompt


@dataclass
class Report:
    about: dict[str, Any]
    prompts: list[Prompt]
    topk: int
    findings: list[Finding] = field(default_factory=list)
    plausibility: dict[str, Any] | None = None
    tokens_per_step: float | None = None
    notes: list[str] = field(default_factory=list)

    def add_about(self, facts: dict[str, Any]) -> None:
        self.about |= facts | {"versions": self.about["versions"] | facts.get("versions", {})}

    def at(self, level: str) -> list[Finding]:
        return [finding for finding in self.findings if finding.level == level]

    @property
    def first(self) -> Finding | None:
        """The failure that says most: the blocks level is the one that knows the layer."""
        ordered = (finding for level in (BLOCKS, OPS, END_TO_END) for finding in self.at(level))
        return next((finding for finding in ordered if finding.in_use and not finding.passed), None)

    @property
    def passed(self) -> bool:
        return self.first is None and not self.doubts

    @property
    def doubts(self) -> list[str]:
        return self.plausibility["doubts"] if self.plausibility else []

    def _headline(self) -> str:
        if first := self.first:
            return f"DIFFERS: first at {first.block}, in its {first.aspect}."
        if self.doubts:
            return "FAILS: the CPU reference gives the same results, but they are not those of a trained model."
        return "AGREES with the CPU reference."

    def verdict(self) -> list[str]:
        about, first = self.about, self.first
        machine = {True: " (emulated)", False: "", None: " (not known whether emulated)"}[about["emulated"]]
        count = f"{about['devices']} x " if "devices" in about else ""
        fallbacks = ", ".join(name for name, is_on in about.get("paths", {}).items() if not is_on)
        lines = [
            self._headline(),
            *([f"Likely cause: {first.cause}."] if first else []),
            f"{count}{about['device']}{machine}; {about['precision']}" + (fallbacks and f"; without {fallbacks}"),
            ", ".join(f"{name} {version}" for name, version in about["versions"].items() if version),
            *(self._summary(level) for level in LEVELS if self.at(level)),
        ]
        for finding in self.at(OPS):
            if not finding.passed and finding is not first:
                lines.append(f"  {finding.aspect}{'' if finding.in_use else ' (not in use)'}: {finding.cause}")
        for finding in self.at(END_TO_END):
            lines.append(
                f"  {finding.aspect}: {'ok' if finding.passed else 'DIFFERS'}, logprob error {finding.error:.2g} "
                f"(noise {finding.noise:.2g}), top-1 {finding.figures['top1_agreement']:.0%}, "
                f"KL {finding.figures['kl']:.2g}"
            )
        return lines + self._plausibility() + self.notes

    def _summary(self, level: str) -> str:
        findings = [finding for finding in self.at(level) if finding.in_use]
        if failed := sum(not finding.passed for finding in findings):
            return f"{level}: {failed} of {len(findings)} comparisons fail"
        closest = max(finding.excess for finding in findings)
        return f"{level}: all {len(findings)} comparisons pass; the closest uses {closest:.0%} of its tolerance"

    def _plausibility(self) -> list[str]:
        if not (found := self.plausibility):
            return []
        perplexities = ", ".join(f"{value:.3g} in {name}" for name, value in found["perplexity"].items())
        drafts = f"; {steps:.2f} tokens a step with MTP" if (steps := found["mtp_tokens_per_step"]) else ""
        doubts = [f"IMPLAUSIBLE for a trained model: {'; '.join(found['doubts'])}."] if found["doubts"] else []
        return [
            f"Perplexity {perplexities}{drafts}",
            f"{found['question']!r} -> {found['sample_answer']!r}",
            *doubts,
            *found["other_readings"],
        ]

    def as_json(self) -> str:
        first, shown = self.first, ("level", "block", "aspect", "passed", "in_use", "excess", "error", "noise", "cause")
        content = {
            "passed": self.passed,
            "first_divergence": first and first.block,
            "likely_cause": first and first.cause,
            **self.about,
            "prompts": [{"name": prompt.name, "tokens": len(prompt.tokens)} for prompt in self.prompts],
            "plausibility": self.plausibility,
            "mtp_tokens_per_step": self.tokens_per_step,
            "notes": self.notes,
            "findings": [{key: getattr(f, key) for key in shown} | f.figures for f in self.findings],
        }
        return json.dumps(json.loads(json.dumps(content), parse_constant=lambda _: None))  # JSON has no infinity
