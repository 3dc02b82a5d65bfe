"""This module puts the summaries of a joint model's submodels together."""

from collections.abc import Mapping
from typing import Any

from nestla.engines.fitting.fit import Fit
from nestla.results.summaries.summary import Summary


def summarise_joint(whole: Fit, summaries: Mapping[str, Summary]) -> Summary:
    """Return each submodel's tables in turn. In the fields, every name starts with that of its submodel."""

    def prefixed(field: str) -> list[dict[str, Any]]:
        records = ((name, record) for name, summary in summaries.items() for record in summary[field])
        return [record | {"name": f"{name}:{record['name']}"} for name, record in records]

    fields: dict[str, Any] = {
        field: sum(summary[field] for summary in summaries.values())
        for field in ("n_rows", "log_likelihood", "edf_total")
    }
    fields |= {field: prefixed(field) for field in ("fixed_effects", "smooth_terms", "copies")}
    shared = [note for note in next(iter(summaries.values())).notes if all(note in s.notes for s in summaries.values())]
    own = [f"{name}: {note}" for name, summary in summaries.items() for note in summary.notes if note not in shared]
    fields |= {"reml_score": -whole.log_marginal_likelihood, "hyperparameters": dict(whole.hyperparameters)}
    fields |= {"submodels": dict(summaries), "notes": own + shared}
    heading = [f"{name}: {s.formula}   ({s.family_name}, {s.n_rows:,} rows)" for name, s in summaries.items()]
    heading.append(
        f"Log marginal likelihood: {whole.log_marginal_likelihood:,.2f}   Total edf: {fields['edf_total']:,.2f}"
    )
    sections = [
        section._replace(title=f"{section.title} of {name}")
        for name, summary in summaries.items()
        for section in summary._sections
    ]
    return Summary(fields, heading, sections, fields["notes"])
