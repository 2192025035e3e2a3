"""The parts of `model.json` and `arrays.npz` that hold a normative model."""

from collections.abc import Mapping
from typing import Any

from neurosvm.analysis.deviations import NormativeModel, RegionSums
from neurosvm.learn.normative.basis import Basis, BasisFactor
from neurosvm.learn.normative.distribution import Distribution
from neurosvm.learn.normative.scoring import Norm
from neurosvm.vbm.formula import Factor


def serialise_normative_model(model: NormativeModel) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the entry "normative" of `model`'s description, and its arrays."""
    distribution = model.features.distribution
    basis = distribution.basis
    description = {
        "label": model.label,
        "formula": model.formula,
        "features": model.feature_names,
        "unit": model.unit,
        "is_mni": model.is_mni,
        "df": distribution.df,
        "terms": [list(map(_serialise_factor, term)) for term in basis.terms],
        "age": basis.age,
        "site": basis.site,
        "age_summary": basis.age_summary,
        "site_shares": basis.site_shares,
    }
    arrays = {"whitening": distribution.whitening} | _serialise_norm("feature", model.features)
    if model.voxels and model.regions:
        arrays |= _serialise_norm("voxel", model.voxels)
        arrays |= {"region_indices": model.regions.indices, "region_weights": model.regions.weights}
    return description, arrays


def parse_normative_model(description: Mapping[str, Any], arrays: Mapping[str, Any]) -> NormativeModel:
    """Invert `serialise_normative_model`, given its `description` and `arrays`."""
    basis = Basis(
        tuple(tuple(map(_parse_factor, term)) for term in description["terms"]),
        description["age"],
        description["site"],
        tuple(description["age_summary"]),
        tuple(description["site_shares"]),
    )

    def parse_norm(prefix: str) -> Norm:
        distribution = Distribution(
            basis,
            arrays["whitening"],
            description["df"],
            arrays[f"{prefix}_coefficients"],
            arrays[f"{prefix}_deviations"],
            arrays[f"{prefix}_variance_coefficients"],
            arrays[f"{prefix}_is_logarithmic"],
        )
        return Norm(distribution, arrays[f"{prefix}_maxima"])

    has_voxels = "masks" in arrays
    return NormativeModel(
        label=description["label"],
        formula=description["formula"],
        feature_names=tuple(description["features"]),
        unit=description["unit"],
        is_mni=description["is_mni"],
        features=parse_norm("feature"),
        voxels=parse_norm("voxel") if has_voxels else None,
        regions=RegionSums(arrays["region_indices"], arrays["region_weights"]) if has_voxels else None,
    )


def _serialise_norm(prefix: str, norm: Norm) -> dict[str, Any]:
    return {
        f"{prefix}_coefficients": norm.distribution.coefficients,
        f"{prefix}_deviations": norm.distribution.deviations,
        f"{prefix}_variance_coefficients": norm.distribution.variance_coefficients,
        f"{prefix}_is_logarithmic": norm.distribution.is_logarithmic,
        f"{prefix}_maxima": norm.maxima,
    }


def _serialise_factor(encoded: BasisFactor) -> dict[str, Any]:
    return {
        "column": encoded.factor.column,
        "function": encoded.factor.function,
        "order": encoded.factor.order,
        "knots": encoded.knots,
        "centre": encoded.centre,
        "scale": encoded.scale,
    }


def _parse_factor(entry: Mapping[str, Any]) -> BasisFactor:
    factor = Factor(entry["column"], entry["function"], entry["order"])
    return BasisFactor(factor, tuple(entry["knots"]), entry["centre"], entry["scale"])
