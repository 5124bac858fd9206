"""Turns a stored model into a deployment that is loaded in both lanes, and unloads it."""

import asyncio
import logging
from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias
from weakref import WeakValueDictionary

from duolane.backends.catalog import SESSIONS
from duolane.models.bundle import TOKENIZER
from duolane.models.config import ModelConfig
from duolane.models.config.generation import GenerateConfig
from duolane.models.errors import NotReady, UnsupportedModel
from duolane.models.processing.interpreter import Interpreter
from duolane.models.processing.tensor_files import load_tensors
from duolane.models.processing.tokenizer import Tokenizer
from duolane.models.registry.registry import Contents, Registry
from duolane.server.background import is_temporary
from duolane.server.build.builder import Builder
from duolane.server.build.cache import BuildCache, Folders
from duolane.server.build.messages import MOST_TOKENS, Examine, Findings, Link, Linked
from duolane.server.config import Settings
from duolane.server.deployments.config_checks import check_declared, check_observed, observed_spec
from duolane.server.deployments.generators import Generators
from duolane.server.deployments.instance import Signature
from duolane.server.deployments.loaded_model import Deployment, LoadedModel
from duolane.server.deployments.planner import Planner
from duolane.server.deployments.plans import ModelFacts
from duolane.server.deployments.residency import Residency
from duolane.server.deployments.sessions import SessionLoader
from duolane.server.deployments.sharding import ShardLoader
from duolane.server.execution.dispatcher import Dispatcher

# The parts of a config that change what examining finds, and those that change what is loaded.
_EXAMINED = {"batching", "shapes", "image", "text", "host_nodes", "reshape", "outputs"}
_LOADED = _EXAMINED - {"image", "text"} | {"backends", "shards"}
_GENERATOR_SIZES = {"context", "cache_tokens"}

LANES = 2  # each may need its own copy of the weights

OnProgress: TypeAlias = Callable[[str], None]  # called with each step's name as it begins

log = logging.getLogger(__name__)


@dataclass(slots=True, eq=False)
class _Shared:
    """A loaded model, and what decides whether another version can have it too."""

    model: LoadedModel
    key: tuple[str | None, ...]
    tried_tokens: int  # the longest text that examining has run
    filling: asyncio.Task[None] | None = None


class Loader:
    def __init__(
        self,
        registry: Registry,
        dispatcher: Dispatcher,
        builder: Builder,
        cache: BuildCache,
        sessions: SessionLoader,
        planner: Planner,
        generators: Generators,
        shards: ShardLoader,
        residency: Residency,
        settings: Settings,
    ) -> None:
        self._registry = registry
        self._dispatcher = dispatcher
        self._builder = builder
        self._cache = cache
        self._sessions = sessions
        self._planner = planner
        self._generators = generators
        self._shards = shards
        self._residency = residency
        self._settings = settings
        self._shared: dict[LoadedModel, _Shared] = {}
        self._tokenizers: WeakValueDictionary[str, Tokenizer] = WeakValueDictionary()

    async def open(
        self, name: str, label: str, contents: Contents, report: OnProgress, is_upload: bool
    ) -> Deployment:
        """Check the config against the model, whose files the caller holds. `warm` loads it.

        Only an upload is refused for a task that would fail. A stored version still serves tensors.
        """
        config = contents.config
        self._shards.check(config)
        if is_upload:
            file = await asyncio.to_thread(self._registry.blobs.fetch, contents.file)
            await asyncio.to_thread(check_declared, config, file, TOKENIZER in contents.companions)
        generate = config.generate
        sizes = generate.model_dump_json(include=_GENERATOR_SIZES) if generate else None
        loaded = config.model_dump_json(include=_LOADED)
        key = (name, contents.digest, contents.samples, loaded, sizes)
        tokenizer = self._tokenizers.get(contents.companions.get(TOKENIZER, ""))
        shared = self._find_shared(key, config, tokenizer)
        if shared is None or not self._is_text_tried(shared, config, tokenizer):
            with closing(Folders(self._cache)) as folders:
                fresh = await self._examine(label, contents, folders, report)
                tokenizer = await self._tokenizer(contents)
                interpreter = self._interpreter(config, fresh.facts, tokenizer)
                if is_upload:
                    check_observed(interpreter, fresh.facts)
                tokens = _tokens(config, interpreter)
                if (shared := self._find_shared(key, config, tokenizer)) is None:
                    shared = self._shared[fresh] = _Shared(fresh, key, tokens)
                    for folder in folders.held:
                        fresh.plans.keep_folder(folder)
            shared.tried_tokens = max(shared.tried_tokens, tokens)
        elif is_upload:
            facts = shared.model.facts
            check_observed(self._interpreter(config, facts, tokenizer), facts)
        model = shared.model
        deployment = Deployment(
            label,
            model,
            model.facts.spec,
            config,
            self._interpreter(config, model.facts, tokenizer),
        )
        model.deployments.add(deployment)
        return deployment

    async def warm(self, deployment: Deployment, report: OnProgress) -> None:
        """Load the deployment's model in both lanes, and wait until it can run."""
        model, shared = deployment.model, self._shared[deployment.model]
        model.note_use()
        model.allow_batches_of(deployment.config.max_batch)
        if model.is_cold:
            generate = deployment.config.generate
            shared.filling = shared.filling or model.background.start(
                self._fill(model, generate, report)
            )
            await asyncio.wait([shared.filling])  # other versions may wait for it too
            if not shared.filling.cancelled():
                shared.filling.result()
        if language := deployment.interpreter.language:
            await asyncio.to_thread(language.warm)
        await self._residency.bring_back(model)
        if model.why_closed:
            raise NotReady(f"{deployment.label} cannot run. {model.why_closed}")

    async def unload(self, deployment: Deployment) -> None:
        """Unload a deployment and its variants, once their requests have finished."""
        await deployment.leases.until_returned()
        await deployment.background.stop()
        while deployment.variants:
            await self.unload(deployment.variants.popitem()[1])
        self._dispatcher.forget(deployment.id)
        if (model := deployment.own_model) is None:
            return
        model.deployments.discard(deployment)
        if not model.deployments and model in self._shared:
            del self._shared[model]
            self._residency.forget(model)
            await model.close()
            self._dispatcher.forget(model.id)

    async def close(self) -> None:
        for model in list(self._shared):
            await model.background.stop()

    def _find_shared(
        self, key: tuple[str | None, ...], config: ModelConfig, tokenizer: Tokenizer | None
    ) -> _Shared | None:
        """Find a loaded model with this key that was prepared for the config's sizes."""
        for shared in self._shared.values():
            model = shared.model
            if shared.key == key and not model.why_closed:
                interpreter = self._interpreter(config, model.facts, tokenizer)
                planned = model.facts.findings.sequences
                tokens = min(_tokens(config, interpreter), MOST_TOKENS)
                if planned and not planned.is_limit and tokens > planned.longest:
                    continue
                images = interpreter.images
                if not images or tuple(images.shapes.values()) in model.facts.samples:
                    return shared
        return None

    def _is_text_tried(
        self, shared: _Shared, config: ModelConfig, tokenizer: Tokenizer | None
    ) -> bool:
        interpreter = self._interpreter(config, shared.model.facts, tokenizer)
        return _tokens(config, interpreter) <= shared.tried_tokens

    def _interpreter(
        self, config: ModelConfig, facts: ModelFacts, tokenizer: Tokenizer | None
    ) -> Interpreter:
        max_pixels = self._settings.max_megapixels * 10**6
        return Interpreter(config, observed_spec(facts), max_pixels, tokenizer)

    async def _tokenizer(self, contents: Contents) -> Tokenizer | None:
        if (blob := contents.companions.get(TOKENIZER)) is None:
            return None
        tokenizer = self._tokenizers.get(blob)
        tokenizer = tokenizer or await asyncio.to_thread(Tokenizer, self._registry.path(blob))
        return self._tokenizers.setdefault(blob, tokenizer)

    async def _examine(
        self, label: str, contents: Contents, folders: Folders, report: OnProgress
    ) -> LoadedModel:
        report("reading its files")
        for blob in contents.blobs:
            await asyncio.to_thread(self._registry.blobs.fetch, blob)
        report("checking the model")
        config, path = contents.config, self._registry.path
        file = await self._model_file(contents, folders)
        vocabulary = contents.companions.get(TOKENIZER)
        examined: dict[str, Any] = dict.fromkeys(_EXAMINED, True)
        examined["generate"] = {"context"}
        job = Examine(
            str(file),
            config.model_dump_json(include=examined, exclude_defaults=True),
            str(path(contents.samples)) if contents.samples else None,
            str(path(vocabulary)) if vocabulary else None,
            run_timeout_s=self._settings.run_timeout_s,
        )
        folder = folders.hold(job)
        findings = await self._builder.run(job, folder, Findings)
        file = folder / findings.adapted if findings.adapted else file
        samples = await asyncio.to_thread(_read_signatures, folder, findings)
        facts = ModelFacts(
            file,
            findings.spec,
            findings,
            samples,
            latency_backend=config.backends.latency,
            throughput_backend=config.backends.throughput,
            host_nodes=config.host_nodes,
            most_output_bytes=self._settings.max_output_mib << 20,
            allows_batching=config.batching,
            lists_shapes=bool(config.shapes),
            shards=config.shards,
        )
        return LoadedModel(label, facts, config.max_batch, self._cache)

    async def _model_file(self, contents: Contents, folders: Folders) -> Path:
        """The file that engines open. Its name, a hash of all the files, keys the cache."""
        file = self._registry.path(contents.file)
        if not contents.companions:
            return file
        companions = {key: str(self._registry.path(b)) for key, b in contents.companions.items()}
        job = Link(str(file), companions, contents.digest)
        folder = folders.hold(job)
        await self._builder.run(job, folder, Linked)
        return folder / job.digest

    async def _fill(
        self, model: LoadedModel, generate: GenerateConfig | None, report: OnProgress
    ) -> None:
        try:
            if model.facts.shards > 1:
                report("splitting the model")
                await self._shards.fill(model, generate)
            elif generate:
                report("preparing the generator")
                await self._generators.prepare(model, generate)
                model.plans.why_none = "A language model's tensors are run by ONNX Runtime."
                self._sessions.stand_by(model)
            else:
                await self._fill_lanes(model, report)
            await self._residency.admit(model)
        except Exception as error:
            model.refuse_runs(str(error))  # so that no later version shares it
            raise
        model.note_loaded()

    async def _fill_lanes(self, model: LoadedModel, report: OnProgress) -> None:
        await self._residency.make_room(LANES * model.facts.file.stat().st_size)
        report("warming the throughput lane")
        await self._sessions.fill_throughput_lane(model)
        report("preparing the latency lane")
        problem = await self._planner.prepare_samples(model)
        if problem and model.facts.latency_backend not in ("auto", SESSIONS):
            if is_temporary(problem):
                raise problem
            raise UnsupportedModel(f"{problem} Set backends.latency to auto or onnxruntime.")
        await self._planner.prepare_batches(model)
        if problem or model.facts.has_variable_shapes or model.facts.spec.optional_inputs:
            await self._sessions.fill_latency_lane(model)
        model.rest_sessions()


def _tokens(config: ModelConfig, interpreter: Interpreter) -> int:
    return interpreter.texts.max_tokens if config.text and interpreter.texts else 0


def _read_signatures(folder: Path, findings: Findings) -> dict[Signature, Path]:
    signatures = {}
    for number in range(len(findings.sample_run_ns)):
        sample = load_tensors(path := folder / f"sample-{number}.npz")
        signatures[tuple(sample[tensor.name].shape for tensor in findings.spec.inputs)] = path
    return signatures
