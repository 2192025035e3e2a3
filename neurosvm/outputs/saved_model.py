"""A trained model as JSON and plain arrays, in format 1 or 2. Loading one runs no code."""

import io
import json
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from neurosvm import __version__
from neurosvm.analysis.trained_model import HeldOutOutputs, TrainedModel, TrainedNormativeModel, TrainingRecord
from neurosvm.dataset.model_inputs import ModelInputs
from neurosvm.errors import InputError
from neurosvm.io.files import format_json, write_file
from neurosvm.learn.domain import TrainingDomain
from neurosvm.learn.dual_model import DualModel, Posterior
from neurosvm.learn.gap import Gaps
from neurosvm.learn.refit import Model
from neurosvm.learn.task import Task
from neurosvm.learn.transformers.combat import Combat
from neurosvm.outputs.saved_normative_model import parse_normative_model, serialise_normative_model
from neurosvm.vbm.space import VoxelSpace
from neurosvm.vbm.terms import Term

FORMAT_VERSION = 2  # adds ComBat and normative models. Other models are written in format 1, which 0.1.0 reads.


def save_model(directory: Path, trained: TrainedModel | TrainedNormativeModel) -> None:
    """Write `model.json` and `arrays.npz`.

    Parameters
    ----------
    directory : Path
        Created if it is missing.
    trained : TrainedModel or TrainedNormativeModel
        The model to save.
    """
    description, arrays = _serialise_record(trained)
    if isinstance(trained, TrainedNormativeModel):
        description["normative"], model_arrays = serialise_normative_model(trained.model)
    else:
        model = trained.model
        description["format_version"] = FORMAT_VERSION if trained.combat else 1
        description["training"]["target_mean"] = trained.target_mean
        description["task"] |= {"pairwise": model.task.pairwise, "one_class": model.task.one_class}
        # C affects only training, and may be infinite.
        description["kernel"] = model.dual_model and {
            name: value for name, value in model.dual_model.candidate.items() if name != "C"
        }
        model_arrays = _serialise_arrays(trained)
    content = io.BytesIO()
    # Support vectors and the parameters of each voxel are large, and do not compress.
    is_dense = "support" in model_arrays or description["format_version"] > 1
    (np.savez if is_dense else np.savez_compressed)(content, **arrays, **model_arrays)
    write_file(directory / "arrays.npz", content.getvalue())
    write_file(directory / "model.json", format_json(description))


def load_model(directory: Path) -> TrainedModel | TrainedNormativeModel:
    """Read a model of `save_model`.

    Parameters
    ----------
    directory : Path
        Such as group/NAME/models/whole-brain.

    Returns
    -------
    TrainedModel or TrainedNormativeModel
        Checked by a trial prediction.

    Raises
    ------
    InputError
        If the directory holds no model, a damaged one, or one of a later format.
    """
    if not (directory / "model.json").is_file():
        raise InputError(f"{directory} is not a saved model: give a directory such as group/NAME/models/whole-brain")
    try:
        description = json.loads((directory / "model.json").read_bytes())
        if description["format_version"] > FORMAT_VERSION:
            raise InputError(
                f"{directory} has model format {description['format_version']}, and this neurosvm reads up to "
                f"{FORMAT_VERSION}; upgrade neurosvm"
            )
        with np.load(directory / "arrays.npz", allow_pickle=False) as arrays:
            trained = _parse_trained_model(description, arrays)
        _check_consistency(trained)
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, OSError, EOFError, RecursionError, zipfile.BadZipFile) as error:
        raise InputError(f"the model in {directory} is damaged: {error}") from None
    return trained


def _serialise_record(trained: TrainingRecord) -> tuple[dict[str, Any], dict[str, Any]]:
    """Return the description and the arrays that every kind of model has."""
    inputs = trained.inputs
    description = {
        "format_version": FORMAT_VERSION,
        "neurosvm_version": __version__,
        "training": {
            "model": trained.name,
            "target": inputs.target,
            "features": inputs.features,
            "fwhm": inputs.fwhm,
            "tiv_column": inputs.tiv_column,
            "proportional": inputs.proportional,
            "standardise_within": inputs.standardise_within,
            "method_version": trained.scan_method_version,
            "participants": trained.participant_ids,
            "row_digests": trained.row_digests,
        },
        "task": {"levels": inputs.levels},
        "tissues": inputs.space.tissues if inputs.space else [],
        "terms": [{"name": term.name, "levels": term.levels, "is_site": term.is_site} for term in inputs.terms],
        "map_source": {
            "tissue_maps": inputs.tissue_maps,
            "smoothness": inputs.smoothness,
            "method_version": trained.map_method_version,
        },
    }
    arrays = {"masks": inputs.space.masks, "affine": inputs.space.affine} if inputs.space else {}
    domain = trained.domain
    if domain:
        description["covariate_limits"] = domain.covariate_limits
        arrays |= {"domain_centre": domain.centre, "domain_scale": domain.scale, "domain_limits": domain.limits}
    return description, arrays


def _serialise_arrays(trained: TrainedModel) -> dict[str, Any]:
    model = trained.model
    arrays = {
        "weights": model.weights,
        "offsets": model.offsets,
        "columns": model.columns,
        "support": model.support,
        "calibration": model.calibration,
    }
    if model.dual_model:
        arrays |= {"coefficients": model.dual_model.coefficients, "intercepts": model.dual_model.intercepts}
    if model.dual_model and model.dual_model.posterior:
        posterior = model.dual_model.posterior
        arrays |= {
            "posterior_projection": posterior.projection,
            "posterior_offsets": posterior.offsets,
            "posterior_terms": np.array([posterior.amplitude, posterior.constant]),
        }
    if trained.combat:
        arrays |= {
            "combat_coefficients": trained.combat.coefficients,
            "combat_covariate_means": trained.combat.covariate_means,
            "combat_deviations": trained.combat.deviations,
            "combat_locations": trained.combat.locations,
            "combat_scales": trained.combat.scales,
            "combat_is_fitted": trained.combat.is_fitted,
        }
    if trained.held_out:
        arrays |= {"held_out_outputs": trained.held_out.outputs, "held_out_truth": trained.held_out.truth}
    if trained.gaps:
        arrays |= {"gaps": np.array([trained.gaps.raw, trained.gaps.corrected]), "gap_trend": trained.gaps.trend}
    return {name: array for name, array in arrays.items() if array is not None}


def _parse_model(description: Mapping[str, Any], arrays: Mapping[str, Any], terms: tuple[Term, ...]) -> Model:
    task = description["task"]
    dual = None
    if description["kernel"]:
        support_indices = np.arange(len(arrays["support"]))
        posterior = None
        if "posterior_terms" in arrays:
            posterior = Posterior(
                arrays["posterior_projection"], arrays["posterior_offsets"], *arrays["posterior_terms"]
            )
        dual = DualModel(
            description["kernel"], support_indices, arrays["coefficients"], arrays["intercepts"], posterior=posterior
        )
    return Model(
        Task(tuple(task["levels"]), task["pairwise"], task["one_class"]),
        terms,
        arrays["weights"],
        arrays["offsets"],
        columns=arrays.get("columns"),
        support=arrays.get("support"),
        dual_model=dual,
        calibration=arrays.get("calibration"),
    )


def _parse_trained_model(
    description: Mapping[str, Any], arrays: Mapping[str, Any]
) -> TrainedModel | TrainedNormativeModel:
    record = _parse_record(description, arrays)
    if "normative" in description:
        return TrainedNormativeModel(**vars(record), model=parse_normative_model(description["normative"], arrays))
    return TrainedModel(
        **vars(record),
        model=_parse_model(description, arrays, record.inputs.terms),
        target_mean=description["training"]["target_mean"],
        combat=_parse_combat(arrays, record.inputs) if description["format_version"] > 1 else None,
        gaps=Gaps(arrays["gaps"][0], arrays["gaps"][1], arrays["gap_trend"]) if "gaps" in arrays else None,
        held_out=HeldOutOutputs(arrays["held_out_outputs"], arrays["held_out_truth"])
        if "held_out_outputs" in arrays
        else None,
    )


def _parse_record(description: Mapping[str, Any], arrays: Mapping[str, Any]) -> TrainingRecord:
    training = description["training"]
    method_version = training["method_version"]
    # `map_source` and the domain are optional in the format.
    default_source = {"tissue_maps": method_version is not None, "smoothness": None, "method_version": method_version}
    map_source = description.get("map_source", default_source)
    domain = None
    if "covariate_limits" in description:
        domain = TrainingDomain(
            arrays["domain_centre"], arrays["domain_scale"], arrays["domain_limits"], description["covariate_limits"]
        )
    tissues = tuple(description["tissues"])
    inputs = ModelInputs(
        target=training["target"],
        levels=tuple(description["task"]["levels"]),
        features=tuple(training["features"]),
        terms=tuple(Term(term["name"], tuple(term["levels"]), term["is_site"]) for term in description["terms"]),
        space=VoxelSpace(arrays["masks"], arrays["affine"], tissues) if tissues else None,
        fwhm=training["fwhm"],
        tiv_column=training["tiv_column"],
        proportional=training["proportional"],
        standardise_within=training["standardise_within"],
        tissue_maps=map_source["tissue_maps"],
        smoothness=map_source["smoothness"],
        has_domain=domain is not None,
    )
    return TrainingRecord(
        name=training["model"],
        inputs=inputs,
        domain=domain,
        scan_method_version=method_version,
        map_method_version=map_source["method_version"],
        participant_ids=training["participants"],
        row_digests=training["row_digests"],
    )


def _parse_combat(arrays: Mapping[str, Any], inputs: ModelInputs) -> Combat:
    """The compiled kernels do not check indices, so each shape is enforced here."""
    *covariates, site = inputs.terms
    covariate_count = sum(len(term.levels) or 1 for term in covariates)
    site_shape = (len(site.levels), inputs.feature_count)
    return Combat(
        arrays["combat_coefficients"].reshape(1 + covariate_count, inputs.feature_count),
        arrays["combat_covariate_means"].reshape(covariate_count),
        arrays["combat_deviations"].reshape(inputs.feature_count),
        arrays["combat_locations"].reshape(site_shape),
        arrays["combat_scales"].reshape(site_shape),
        arrays["combat_is_fitted"].reshape(len(site.levels)),
    )


def _check_consistency(trained: TrainedModel | TrainedNormativeModel) -> None:
    """Predict a row of zeros: arrays with inconsistent shapes then raise."""
    inputs = trained.inputs
    if isinstance(trained, TrainedNormativeModel):
        model = trained.model
        columns = {term.name: np.ones((1, len(term.levels) or 1)) for term in inputs.terms}
        row = np.zeros((1, inputs.feature_count), np.float32)
        model.features.score(model.regions.transform(row) if model.regions else row, columns)
        if model.voxels:
            model.voxels.score(row, columns)
        return
    covariate_count = sum(len(term.levels) or 1 for term in inputs.terms)
    outputs = trained.model.compute_outputs(
        np.zeros((1, inputs.feature_count), np.float32), np.zeros((1, covariate_count))
    )
    if not np.isfinite(trained.model.task.predict(outputs) + outputs).all():
        raise ValueError("its numbers are not finite")
