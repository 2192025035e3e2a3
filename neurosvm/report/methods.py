"""Compose the methods paragraph of a paper from the analysis that ran."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from importlib.resources import files
from typing import Any

from neurosvm.learn.learners.base import AUTO
from neurosvm.learn.models import WHOLE_BRAIN
from neurosvm.learn.transformers import get_transformer
from neurosvm.learn.transformers.combat import MIN_ADAPTATION_ROWS
from neurosvm.report.deviations import NormativeView
from neurosvm.report.model_view import ModelView
from neurosvm.report.pages import MEASURE_NAMES, TISSUE_NAMES, lowercase_first
from neurosvm.report.views import AnalysisView

# A sentence cites a reference as [key].
_REFERENCES = json.loads((files("neurosvm.report") / "templates" / "references.json").read_bytes())
_TIV_SENTENCES = {
    "divided": "Values were divided by total intracranial volume.",
    "not adjusted": "Total intracranial volume was not adjusted for.",
}
_CUT_PHRASES = {
    "p": "at uncorrected p < {:g}",
    "fdr": "at a false discovery rate of {:g}",
    "fwe": "at Bonferroni-corrected p < {:g}",
    "fndr": "at a local false discovery rate below {:g} [fndr]",
    "top": "that were among the strongest {:,.0f}",
}
_FORWARD_CRITERIA = {
    "scatter": "the scatter ratio",
    "score": "the inner cross-validated score at the simplest parameters",
}
_MULTICLASS_SCHEMES = {"ovo": "one against one", "ovr": "one against the rest"}
_ATLAS_NAMES = {"aal": "AAL [aal]", "aal3": "AAL3 [aal3]"}


@dataclass(frozen=True)
class MethodsSection:
    """A `paragraph` with numbered citations, and its `references` in that order."""

    paragraph: str
    references: list[str]


def compose_methods(view: AnalysisView) -> MethodsSection:
    """Describe the data, the univariate test, the models and their inference.

    Parameters
    ----------
    view : AnalysisView
        The analysis.

    Returns
    -------
    MethodsSection
        Plain text.
    """
    sentences = list(_describe_data(view))
    if view.tests:
        sentences += _describe_formula_tests(view) if view.design.formula else _describe_univariate_test(view)
        sentences += _describe_correction(view)
    if view.models:
        sentences += _describe_validation(view)
        for model in view.models:
            sentences += _describe_model(view, model)
        sentences += _describe_model_inference(view)
    if view.normative:
        sentences += _describe_normative_model(view.normative)
    return _number_citations(" ".join(sentences))


def _number_citations(text: str) -> MethodsSection:
    citation = re.compile(rf"\[({'|'.join(_REFERENCES)})\]")
    keys = list(dict.fromkeys(citation.findall(text)))
    paragraph = citation.sub(lambda match: f"[{keys.index(match[1]) + 1}]", text)
    return MethodsSection(paragraph, [_REFERENCES[key] for key in keys])


def _join_words(items: Iterable[Any], conjunction: str = "and") -> str:
    *others, last = map(str, items)
    return f"{', '.join(others)} {conjunction} {last}" if others else last


def _describe_data(view: AnalysisView) -> Iterator[str]:
    design = view.design
    data = view.data
    source = "samples" if data.is_table else "maps"
    if data.ratings:
        source = "participants' T1-weighted scans"
    if design.subject:
        source = "T1-weighted scans" if data.ratings else source
        source += f", from {design.subject_count} distinct values of {design.subject},"
    elif design.group_sizes:
        source += f" ({_join_words(f'{level}: n = {count}' for level, count in design.group_sizes.items())})"
    software = f"neurosvm {view.versions['neurosvm']}, on Nipype {view.versions['nipype']} [nipype]"
    yield f"We analysed {design.sample_count} {source} with {software}."
    if view.settings.where:
        yield f"Only rows with {view.settings.where} were included."
    if data.averaged_session_count:
        yield f"For {data.averaged_session_count} of them, repeated runs were rigidly realigned and averaged."
    if data.ratings:
        yield (
            f"In neurosvm's preprocessing (method {view.versions['method']}), each scan was corrected for bias with a "
            "mixture model guided by SPM's tissue probability maps, denoised by non-local means, and segmented into "
            "partial volumes of grey matter, white matter and cerebrospinal fluid. These were normalised by a "
            "diffeomorphic warp to CAT12's 1.5 mm template in MNI152NLin2009cAsym space, and modulated by the "
            "Jacobian of the whole transform."
        )
    if data.ratings and view.settings.longitudinal:
        yield (
            "That segmentation and warp were made once for each participant, from the mean of the sessions after "
            "rigid alignment in the space midway between them. Each session's maps were the template's, modulated by a "
            "small symmetric deformation and by the remaining change of intensity beside cerebrospinal fluid, after "
            "differences in bias field, contrast and blur had been removed."
        )
    if not data.is_table:
        yield _describe_smoothing_and_mask(view)
    if view.settings.scale == "within-group":
        yield f"Each voxel was first standardised within its own {view.settings.cv_group}, without the labels."
    if design.tiv_handling in _TIV_SENTENCES:
        yield _TIV_SENTENCES[design.tiv_handling]


def _describe_smoothing_and_mask(view: AnalysisView) -> str:
    settings = view.settings
    fwhm = settings.smoothing_fwhm
    smoothing = f"smoothed by a Gaussian of {fwhm:g} mm FWHM" if fwhm else "not smoothed further"
    if view.data.is_presmoothed:
        smoothing = f"smoothed already, and were here {smoothing}"
    subject = "Maps"
    masks = []
    if view.data.is_tissue_maps:
        subject += f" of {_join_words(TISSUE_NAMES[tissue] for tissue in view.tissues)}"
        masks.append("where the smoothed template had over 0.2 of the tissue")
    if settings.mask:
        masks.append("within a given mask")
    if settings.regions:
        masks.append(f"within {_join_words(settings.regions)}")
    return f"{subject} were {smoothing}, and analysed {_join_words(masks or ['wherever they varied'])}."


def _describe_columns(view: AnalysisView) -> str:
    counts = {test.tissue: f"{test.column_count:,}" for test in view.tests}
    if list(counts.values()) == ["1"]:
        return f"the {view.data.column_noun.removesuffix('s')}"
    return f"each of {_join_words(counts.values())} {view.data.column_noun}"


def _describe_additions(view: AnalysisView) -> Iterator[str]:
    if view.design.added_terms:
        terms = _join_words(view.design.added_terms)
        yield f"The model included {terms} because of an association with a tested effect in the design (p < 0.01)."
    if any(test.is_follow_up for test in view.tests):
        yield "Each pair of levels was also compared, by a t contrast of the same model."


def _describe_formula_tests(view: AnalysisView) -> Iterator[str]:
    design = view.design
    yield (
        f"In {_describe_columns(view)} we fitted the general linear model {design.formula}, with numeric "
        "variables centred and factors in sum coding, so that each term was tested marginally (type III)."
    )
    tests = {test.contrast or design.target: test for test in view.tests if not test.is_follow_up}
    for name, test in tests.items():
        details = [test.name + (", two-sided" if test.statistic_name == "t" else "")]
        if test.variance_factors:
            details.append(f"separate residual variances by {_join_words(test.variance_factors)}")
        if test.is_target_ranked:
            details.append("ranks in place of a skewed predictor")
        if design.subject and not test.is_sign_flipped:
            details.append("on the mean of each cluster")
        hypothesis = f"the contrast {test.definition}" if test.definition else name
        yield f"We tested {hypothesis} ({'; '.join(details)}), with {test.effect_size_name} as the effect size."
    if any(test.name.startswith("Within-subject") for test in view.tests):
        yield f"Within-subject effects were estimated from the deviations from the mean of each {design.subject}."
    if any(test.is_sign_flipped for test in view.tests) and not view.settings.equal_variance:
        yield "Repeated measures had a cluster-robust (CR2) variance, with small-sample degrees of freedom."
    yield from _describe_additions(view)


def _describe_univariate_test(view: AnalysisView) -> Iterator[str]:
    design = view.design
    test = view.tests[0]
    # The names of the unpaired tests start with a proper noun or a symbol.
    test_name = lowercase_first(test.name) if design.pair_count else test.name
    if test.statistic_name == "t":
        test_name += ", two-sided"
    model = f"a general linear model ({test_name})"
    covariates = [*design.confounds, *design.added_terms]
    if covariates:
        model += f", with {_join_words(covariates)} as covariate{'s' if len(covariates) > 1 else ''}"
    target = f"the ranks of {design.target}, which is skewed," if test.is_target_ranked else design.target
    yield f"The effect of {target} was tested in {_describe_columns(view)} by {model}."
    yield from _describe_additions(view)
    if design.pair_count:
        yield (
            f"The comparison was paired within each {view.settings.cv_group}, "
            f"and used the {design.pair_count} that had more than one {design.target}."
        )
    elif design.is_within_cv_group:
        yield f"The comparison was made within each {view.settings.cv_group}."
    if test.variance_factors:
        yield f"The residual variance was estimated separately by {_join_words(test.variance_factors)}."
    yield f"The effect size is {test.effect_size_name}."
    if design.has_row_blocks:
        yield "Related rows (one unit's, or a block of trials) were averaged for this test, and always permuted whole."


def _describe_correction(view: AnalysisView) -> Iterator[str]:
    test = view.tests[0]
    if not test.has_fwe:
        yield f"The false discovery rate was controlled at 0.05{view.family} [fdr]."
        return
    statistics = ["the maximum statistic"]
    if test.significant.clusters is not None:
        statistics.insert(0, f"cluster mass (clusters formed at p < {view.settings.cluster_threshold:g})")
    if test.significant.tfce is not None:
        statistics.append("threshold-free cluster enhancement [tfce]")
    primary, *secondary = statistics
    schemes = []
    permuted_tests = [test for test in view.tests if not test.is_sign_flipped]
    if permuted_tests:
        scheme = "permutations of the reduced model's residuals"
        if any(test.variance_factors for test in permuted_tests):
            scheme += ", standardised within each variance group"
        strata = [*filter(None, [view.settings.site])] if view.design.formula else view.design.permutation_strata
        schemes.append(f"{scheme}, within {_join_words(strata)}" if strata else scheme)
    if len(permuted_tests) < len(view.tests):
        schemes.append("sign flips of each subject's reduced-model residuals")
    yield (
        f"Family-wise error was controlled at 0.05{view.family} for {primary}, "
        f"from {test.permutation_count:,} {', or '.join(schemes)}."
    )
    if "contrasts" in view.family:
        yield "The contrasts were combined by the smallest p-value of each resample."
    if secondary:
        yield f"The same permutations gave secondary corrections, for {_join_words(secondary)}."


def _describe_normative_model(normative: NormativeView) -> Iterator[str]:
    summary = normative.summary
    features = "voxel, and each region of the unsmoothed maps" if normative.has_voxels else "feature"
    factors = normative.variance_factors
    variance = f", with a log variance that was linear in {_join_words(factors)}" if factors else ""
    yield (
        f"In the {summary['reference_subjects']} subjects labelled {summary['label']}, each {features} was modelled by "
        f"{summary['formula'] or 'its mean'}{variance}; a skewed {'region' if normative.has_voxels else 'feature'} was "
        "log-transformed."
    )
    yield (
        "Deviations were scored against Student's predictive distribution [crawford] and converted to z, with each "
        "reference subject held out. Family-wise p-values compared |z| with the largest |z| of each reference subject."
    )


def _describe_validation(view: AnalysisView) -> Iterator[str]:
    cv_group = view.settings.cv_group
    scheme = view.design.cross_validation
    if cv_group:
        scheme += f", keeping the rows of each {cv_group} together"
    if view.design.is_rebalanced:
        scheme += f"; one {cv_group or 'sample'} of each class was left out at a time [loo]"
    if view.design.time_unit:
        yield (
            f"The models were given the least-squares rate of change per {view.design.time_unit} of each of the "
            f"{view.design.model_sample_count} subjects with two sessions or more."
        )
    yield f"Models were validated by {scheme}."
    group_count = view.models[0].scored_group_count
    if group_count:
        yield f"Held-out predictions were scored within each {cv_group}, and {group_count} scores averaged."
    if view.settings.harmonize:
        covariates = view.design.model_confounds[:-1]
        preserved = f", preserving {_join_words(covariates)}" if covariates else ""
        yield (
            f"For the models, each {view.settings.site}'s location and scale were removed by ComBat [combat], "
            f"fitted in each training fold without the target{preserved}. A site outside a training "
            f"fold was harmonised from its own rows if it had {MIN_ADAPTATION_ROWS} or more."
        )
    removal = "the removal of the covariates (fitted without the target), " if view.design.model_confounds else ""
    yield f"Every further step, including {removal}centring and any selection, used the training fold alone."


def _describe_model(view: AnalysisView, model: ModelView) -> Iterator[str]:
    if model.is_baseline:
        yield "For comparison, a linear model was given only the covariates."
        return
    name = "primary" if model.name == WHOLE_BRAIN and view.is_restricted else model.name
    options = "; ".join(_list_model_options(model, len(view.design.group_sizes)))
    inputs = _describe_reduction(model, _describe_selection(view, model))
    solver = f", solved by {model.learner.solver}" if model.learner.solver else ""
    yield f"The {name} model was {model.learner.title} ({options}) on {inputs}{solver}."
    if AUTO in model.refit.parameters.values():
        yield f"Its regularisation was chosen in each training fold by {model.learner.auto_criterion}."
    if model.search_candidates:
        yield "Its parameters were chosen by a nested cross-validation of up to five folds; ties went to the simpler."
    if model.method.probability:
        yield "Its probabilities came from a logistic fit to decisions held out within the training fold."


def _list_model_options(model: ModelView, class_count: int) -> list[str]:
    method = model.method
    candidates = model.search_candidates or [model.refit.parameters]
    options = []
    for name in dict.fromkeys(name for candidate in candidates for name in candidate):
        values = dict.fromkeys(candidate[name] for candidate in candidates if name in candidate)
        labels = [value if isinstance(value, str) else f"{value:g}" for value in values]
        options.append(f"{name} {_join_words(labels, 'or')}")
    if class_count and model.learner.uses_class_weights:
        options.append(f"class weights {_join_words(method.class_weight or ['balanced'])}")
    if class_count > 2 and model.learner.uses_multiclass_scheme:
        options.append(_MULTICLASS_SCHEMES[method.multiclass])
    if model.learner.uses_kernel_scaling and not method.no_kernel_scaling:
        options.append("samples scaled to a mean squared length of 1")
    return options


def _describe_selection(view: AnalysisView, model: ModelView) -> str:
    """Name the selected columns. No count exceeds the number of columns."""
    method = model.method
    column_count = view.data.column_count
    noun = f"standardised {view.data.column_noun}" if method.scale == "standard" else view.data.column_noun
    text = f"all analysed {noun}"
    if method.ranking:
        scores = "shrinkage CAT scores [cat]" if method.ranking == "cat" else "t-tests"
        if len(view.design.group_sizes) > 2:
            scores += " of any group against the rest"
        threshold = min(method.threshold, column_count) if method.cut == "top" else method.threshold
        text = f"the {noun} with {scores} {_CUT_PHRASES[method.cut].format(threshold)}"
        if method.min_cluster > 1:
            text += f", in clusters of at least {method.min_cluster}"
        if method.cut != "top":
            min_features = min(method.get_min_features(has_voxels=not view.data.is_table), column_count)
            text += f" (or the strongest {min_features}, if fewer passed)"
    if method.forward_criterion:
        max_features = min(method.max_features, column_count)
        criterion = _FORWARD_CRITERIA[method.forward_criterion]
        text = f"up to {max_features} chosen by forward selection, on {criterion}, from {text}"
    return text


def _describe_reduction(model: ModelView, inputs: str) -> str:
    method = model.method
    if not method.reduce:
        return inputs
    if method.reduce == "pca":
        limit = f", at most {method.components}" if method.components else ""
        return f"the principal components ({method.variance:.0%} of the variance{limit}) of {inputs}"
    if method.reduce == "mds":
        return f"{model.refit.component_count} dimensions of a classical scaling of {inputs}"
    return f"{get_transformer(method.reduce).title} of {inputs}"


def _describe_model_inference(view: AnalysisView) -> Iterator[str]:
    primary = view.models[0]
    if primary.p_value is not None:
        strata = list(view.design.permutation_strata)
        if view.design.has_covariates:
            strata.insert(0, "quintiles of its expected value given the covariates")
        within = f" within {_join_words(strata)}" if strata else ""
        yield (
            f"The {lowercase_first(MEASURE_NAMES[primary.measure])} was tested by repeating the whole procedure on "
            f"{primary.permutation_count:,} permutations of the target{within}."
        )
    if primary.intervals:
        yield "Its 95% interval was widened as far as the permuted scores varied more than independent ones would."
    if primary.measure == "r":
        yield "Each fold's mean training prediction was subtracted before predictions were correlated with the target."
    if primary.gap_correlations.get("gap_corrected") is not None:
        yield "The gap's linear trend with the target was estimated by cross-validation within the training fold."
    if view.data.has_atlas and any(model.is_linear and not model.is_baseline for model in view.models):
        atlas = _ATLAS_NAMES.get(view.settings.atlas.lower(), "atlas")
        yield (
            "Linear models' weights were averaged over the folds and converted to patterns [pattern], and "
            f"{atlas} regions were ranked by their mean absolute weight."
        )
    if any(model.is_linear and model.permutation_count and not model.is_baseline for model in view.models):
        yield (
            "The same permutations gave family-wise p-values for the pattern, as each feature's partial correlation "
            f"with the model's output times the output's with the target"
            f"{'' if view.data.is_table else ', and its root mean square in each region'}."
        )
