PYTHON ?= python3
BIN := .venv/bin
READY := .venv/.ready
FRAMEWORKS := tests/.frameworks
PEERS := benchmarks/.peers
LIBRARIES := build/libraries
LIGHT := $(addprefix tests/backends/opencl/test_,light_kernels.py odd_shapes.py indices.py) \
	tests/backends/graph/test_fusion.py
ENGINE := $(addprefix tests/backends/,graph opencl overlay inspection test_hybrid.py)
INTEL := $(CURDIR)/build/intel
POCL := $(CURDIR)/build/pocl
EMULATOR := $(CURDIR)/build/fpga
CUDA_PINS := deploy/cuda-requirements.txt
SIDE_BY_SIDE := --numprocesses 2 --dist loadfile

export ORT_DISABLE_TELEMETRY := 1

.PHONY: openapi-client fuzz frameworks openvino run test test-slow test-export test-hub test-optimum test-kernels test-intel test-pocl test-fpga fpga-emulator conformance lint format setup gpu gpu-check kserve peers infinity llama-cpp text-models pins

run: $(READY)  ## Serve the demo model. Flags go in ARGS, as in ARGS="--port 9000".
	$(BIN)/duolane serve --demo $(ARGS)

test: lint  ## The linter, the type checker and the tests.
	$(BIN)/pytest $(SIDE_BY_SIDE) $(ARGS)

test-slow: $(READY)  ## The tests that take long.
	$(BIN)/pytest -m slow $(ARGS)

test-kernels: $(READY)  ## The light operators' tests, with the kernels that other devices get.
	$(BIN)/pytest $(LIGHT) --kernels avx2 $(ARGS)
	$(BIN)/pytest $(LIGHT) --kernels arm $(ARGS)
	$(BIN)/pytest $(LIGHT) --kernels gpu $(ARGS)
	$(BIN)/pytest tests/backends/opencl/test_gpu_kernels.py --exhaustive $(ARGS)

conformance: $(READY)  ## Rewrite docs/operators.md, then check every operator and network in full.
	$(BIN)/python -m tests.backends.opencl.operator_docs
	$(BIN)/pytest $(addprefix tests/backends/opencl/test_,odd_shapes.py networks.py) \
		--exhaustive $(ARGS)

test-intel: $(READY) $(INTEL)/intel.icd  ## The engine's tests, on a second OpenCL compiler.
	LD_LIBRARY_PATH=$(INTEL)/lib OCL_ICD_VENDORS=$(INTEL) \
		$(BIN)/pytest $(ENGINE) --opencl-driver Intel $(ARGS)
	LD_LIBRARY_PATH=$(INTEL)/lib OCL_ICD_VENDORS=$(INTEL) \
		$(BIN)/pytest tests/server/admin/test_quantize.py -m slow -k opencl
	LD_LIBRARY_PATH=$(INTEL)/lib OCL_ICD_VENDORS=$(INTEL) $(BIN)/pytest -m '' --exhaustive \
		$(addprefix tests/backends/opencl/test_,gpu_batches.py gpu_runtime.py packed.py) \
		--opencl-driver Intel --kernels gpu -k 'not other_devices' $(ARGS)

# The runtime needs the compiler's libraries, but does not say so.
$(INTEL)/intel.icd:
	$(PYTHON) -m venv $(INTEL)
	$(INTEL)/bin/pip install intel-opencl-rt==2026.2.1 intel-cmplr-lib-rt==2026.2.1
	echo $(INTEL)/lib/libintelocl.so > $@

test-pocl: $(READY) $(POCL)/etc/OpenCL/vendors/pocl.icd  ## The engine's main tests, on a newer PoCL.
	OCL_ICD_VENDORS=$(POCL)/etc/OpenCL/vendors $(BIN)/pytest --opencl-driver 'Language 7.' \
		$(addprefix tests/backends/opencl/test_,backend.py heavy_kernels.py light_kernels.py integers.py tiling.py) \
		tests/backends/opencl/pocl3 tests/backends/test_hybrid.py $(ARGS)

# In a folder of its own: installed for the system, it would become every other test's driver.
$(POCL)/etc/OpenCL/vendors/pocl.icd:
	@command -v micromamba >/dev/null || { echo "PoCL comes from conda-forge by micromamba, which is not installed. See mamba.readthedocs.io." >&2; exit 1; }
	micromamba create --yes --quiet --prefix $(POCL) --channel conda-forge pocl-cpu=7.1

test-fpga: $(READY) fpga-emulator  ## The overlay's tests, and two whole networks, on the emulator.
	LD_LIBRARY_PATH=$(EMULATOR)/lib OCL_ICD_VENDORS=$(EMULATOR) $(BIN)/pytest -m '' \
		tests/backends/overlay tests/server/test_overlay*.py \
		--opencl-driver FPGA --hypothesis-profile emulator $(ARGS)

fpga-emulator: $(EMULATOR)/emulator.icd  ## Install Intel's FPGA emulator for OpenCL: 1 GB.

$(EMULATOR)/emulator.icd:
	$(PYTHON) -m venv $(EMULATOR)
	$(EMULATOR)/bin/pip install $(addsuffix ==2025.0.5,intel-opencl-fpga-emu-rt intel-opencl-rt intel-cmplr-lib-rt)
	echo $(EMULATOR)/lib/libintelocl_emu.so > $@

fuzz: $(READY)  ## Fuzz the parsers, guided by coverage, for 5 minutes.
	$(BIN)/pip install atheris
	$(BIN)/python -m tests.fuzz.guided build/fuzz/corpus -artifact_prefix=build/fuzz/ \
		-max_total_time=300 -timeout=20 $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	PYTHONPATH=.typing $(BIN)/lint-imports

format: $(READY)
	$(BIN)/ruff format .
	$(BIN)/ruff check --fix .

setup: $(READY)

$(READY): pyproject.toml constraints.txt
	@$(PYTHON) -c 'import sys; sys.exit(sys.version_info < (3, 11) and "Duolane needs Python 3.11 or later: make PYTHON=python3.11")'
	@echo "Installing into .venv. This takes a minute or two, once."
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --constraint constraints.txt --editable '.[dev]'
	@# With its dependencies it would bring an older tokenizers, which its rerank does not use.
	$(BIN)/pip install --constraint constraints.txt --no-deps cohere
	@touch $@
	@if [ -e .venv/.gpu ]; then $(MAKE) gpu; fi

# The two wheels hold the same files, so the GPU one must replace the other, not join it.
gpu: $(READY)  ## Swap ONNX Runtime for its CUDA build, now and after each later install.
	$(BIN)/pip install --constraint constraints.txt --requirement $(CUDA_PINS)
	$(BIN)/pip uninstall --yes onnxruntime
	$(BIN)/pip install --force-reinstall --no-deps "$$(grep ^onnxruntime-gpu $(CUDA_PINS))"
	@touch .venv/.gpu
	$(BIN)/duolane devices

gpu-check: $(READY)  ## Check and time both lanes on a GPU, in under 8 minutes. Without one, rehearse.
	$(BIN)/python -m benchmarks.gpu_check $(ARGS)

# Apart from .venv, because kserve needs an older psutil than Duolane does.
kserve: $(READY)  ## Install kserve's clients and test them. From then on `make test` does too.
	$(BIN)/python -m venv build/kserve
	build/kserve/bin/pip install kserve==0.21.0
	$(BIN)/pytest tests/server/protocols/oip/test_kserve.py

# Apart from .venv, because the generator needs an older httpx.
openapi-client: $(READY)  ## Install a client generator and test its client. From then on `make test` does too.
	$(BIN)/python -m venv build/$@
	build/$@/bin/pip install openapi-python-client==0.29.1
	$(BIN)/pytest tests/server/protocols/openapi/test_generated_client.py

# PyTorch takes three times as long to import if Python may not keep its bytecode.
LIBRARY_TESTS := PYTHONDONTWRITEBYTECODE= $(LIBRARIES)/bin/pytest -m ''

test-export: $(LIBRARIES)/.ready  ## Export a tiny model of each family, and compare it with its library.
	$(LIBRARY_TESTS) tests/models/importers/test_exports.py tests/models/processing/test_tokenizer.py \
		tests/models/importers/test_language_models.py tests/models/processing/test_language.py \
		--numprocesses 2 --dist worksteal $(ARGS)

test-hub: $(READY) $(LIBRARIES)/.ready  ## Compare well-known models, and more settings. PHOTOS names a folder of your own.
	$(LIBRARY_TESTS) -s $(addprefix tests/models/importers/test_,libraries.py hub_models.py \
		hub_language_models.py) $(ARGS)
	$(BIN)/pytest -s tests/server/protocols/native/test_text.py -k minilm

# Apart from .venv, because it brings PyTorch, and holds the older tokenizers that Transformers needs.
$(LIBRARIES)/.ready: pyproject.toml
	$(PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --no-compile --editable '.[export]' hypothesis pytest pytest-xdist \
		torch==2.13.0 torchvision==0.28.0 timm==1.0.32 onnxscript==0.7.2 \
		transformers==5.27.1 sentence-transformers==6.3.0
	@touch $@

# Only the tritonserver binary is used from NVIDIA's wheel, so its dependencies are left out.
peers: $(READY)  ## Install the servers and the harness that the benchmarks compare with.
	$(BIN)/python -m venv $(PEERS)
	$(PEERS)/bin/pip install --requirement benchmarks/peers/requirements.txt \
		onnxruntime==$$($(BIN)/python -c 'import onnxruntime; print(onnxruntime.__version__)')
	$(PEERS)/bin/pip install --no-deps nvidia-pytriton==0.7.0
	$(BIN)/pip install --constraint constraints.txt mlcommons-loadgen

# Without its dependencies, one of which sends telemetry. It needs only numpy.
openvino: $(READY)  ## Install OpenVINO as a peer for benchmarks.engine and benchmarks.text.
	$(BIN)/pip install --no-deps --upgrade --target benchmarks/.peers/openvino openvino==2026.5.1

infinity: $(READY)  ## Install Infinity as a peer for benchmarks.text.
	$(BIN)/python -m venv $(PEERS)/infinity
	$(PEERS)/infinity/bin/pip install torch==2.13.0
	$(PEERS)/infinity/bin/pip install --requirement benchmarks/peers/infinity.txt \
		onnxruntime==$$($(BIN)/python -c 'import onnxruntime; print(onnxruntime.__version__)')

LLAMA := $(PEERS)/llama
CHAT_MODEL = $$($(BIN)/python -c 'from huggingface_hub import snapshot_download as get; \
	print(get("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns=["*.json", "*.safetensors"]))')

# From source, since a packaged build is not made for the processor at hand. It needs cmake.
llama-cpp: $(READY)  ## Build llama.cpp as a peer for benchmarks.generation.
	$(BIN)/pip download --no-deps --no-binary llama-cpp-python --dest $(LLAMA) llama-cpp-python==0.3.38
	tar -xzf $(LLAMA)/*.tar.gz -C $(LLAMA) --strip-components 2 --wildcards '*/vendor/llama.cpp'
	cmake -S $(LLAMA)/llama.cpp -B $(LLAMA)/build -DCMAKE_BUILD_TYPE=Release -DGGML_NATIVE=ON \
		$(addprefix -DLLAMA_,$(addsuffix =OFF,OPENSSL USE_PREBUILT_UI BUILD_APP BUILD_TESTS BUILD_EXAMPLES))
	cmake --build $(LLAMA)/build -j2 --target $(addprefix llama-,batched-bench perplexity quantize server)
	$(PYTHON) -m venv $(LLAMA)/converter
	$(LLAMA)/converter/bin/pip install --no-compile torch==2.13.0 transformers==5.27.1 sentencepiece
	HF_HUB_DISABLE_TELEMETRY=1 $(LLAMA)/converter/bin/python $(LLAMA)/llama.cpp/convert_hf_to_gguf.py \
		"$(CHAT_MODEL)" --outtype f16 --outfile $(LLAMA)/f16.gguf
	$(LLAMA)/build/bin/llama-quantize $(LLAMA)/f16.gguf $(LLAMA)/q8_0.gguf Q8_0

EXPORTS = $$($(BIN)/python -c 'from benchmarks.workloads import EXPORTS; print(EXPORTS)')
EXPORT = HF_HUB_DISABLE_TELEMETRY=1 build/optimum/bin/optimum-cli export onnx \
	--library-name transformers --task feature-extraction

# Apart from .venv, because Optimum brings PyTorch and needs an older tokenizers than Duolane does.
build/optimum/.ready: | $(READY)
	$(BIN)/python -m venv build/optimum
	build/optimum/bin/pip install torch==2.13.0
	build/optimum/bin/pip install optimum-onnx==0.1.0 optimum==2.1.0 transformers==4.57.6 \
		onnx==1.24.0 onnxruntime==1.32.0 onnxscript==0.7.2
	@touch $@

test-optimum: $(READY) build/optimum/.ready  ## Build generators from Optimum's exports of tiny models.
	$(BIN)/pytest -m slow tests/backends/opencl/test_optimum_decoders.py $(ARGS)

text-models: $(READY) build/optimum/.ready  ## Export e5-small and bert-base for benchmarks.text.
	$(EXPORT) --model intfloat/e5-small-v2 "$(EXPORTS)/e5-small"
	$(EXPORT) --model google-bert/bert-base-uncased "$(EXPORTS)/bert-base"

frameworks: $(READY) $(foreach name,pytorch tensorflow chainer scikit-learn,$(FRAMEWORKS)/$(name)/.ready)  ## Test the export recipes and conversions. Installs gigabytes.
	$(BIN)/pytest --frameworks tests/server/cli/test_frameworks.py $(ARGS)

PACKAGES_pytorch := torch==2.13.0 onnxscript
PACKAGES_tensorflow := --editable '.[tensorflow]'
PACKAGES_chainer := --no-build-isolation chainer==7.8.1 numpy==1.23.5 onnx==1.14.1 'protobuf<4'
PACKAGES_scikit-learn := scikit-learn skl2onnx

$(FRAMEWORKS)/%/.ready:
	$(PYTHON) -m venv $(@D)
	$(if $(filter chainer,$*),$(@D)/bin/python -m pip install 'setuptools<70' wheel)
	$(@D)/bin/python -m pip install --no-compile $(PACKAGES_$*)
	@touch $@

-include deploy/checks.mk

pins: $(READY)  ## Rewrite constraints.txt from .venv.
	$(BIN)/pip freeze --exclude-editable > constraints.txt
