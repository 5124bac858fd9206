# Checks that need programs besides Python. Each installs them into build/tools, unless they are
# on the PATH already, and its tests start and stop them.

TOOLS := $(CURDIR)/build/tools
IMAGES := $(CURDIR)/build/image
WITH_TOOLS := PATH="$(TOOLS)/conda/bin:$(TOOLS)/debian/usr/bin:$$PATH:/usr/sbin"
CHECK := $(WITH_TOOLS) $(BIN)/pytest -m 'slow or not slow'
BUILDAH := buildah --root $(IMAGES)/storage --runroot $(IMAGES)/run --storage-driver vfs
S3_TESTS := tests/models/registry/store tests/models/registry/test_shared_registry.py tests/server/deployments/versions/test_replicas.py
PROTOS := server/protocols/oip/grpc/inference.proto models/importers/triton_config.proto
TARGET ?= cpu

.PHONY: descriptors test-helm test-s3 test-shards test-alerts test-image image

descriptors: $(READY)  ## Compile each .proto to the descriptor set beside it, which is committed.
	for name in $(PROTOS:.proto=); do \
		$(BIN)/python -m grpc_tools.protoc --proto_path=$$(dirname $$name) \
			--descriptor_set_out=$$name.binpb $$name.proto || exit; \
	done

test-helm: $(READY)  ## Install and upgrade the chart on a real Kubernetes API server.
	@$(WITH_TOOLS) deploy/install-tools.sh helm kubectl kube-apiserver kube-controller-manager \
		etcd docker-compose openssl
	$(CHECK) $(addprefix tests/deploy/test_,chart.py cluster.py manifests.py) $(ARGS)

test-s3: $(READY)  ## Replicas that share a SeaweedFS bucket, behind haproxy.
	@$(WITH_TOOLS) deploy/install-tools.sh weed haproxy
	$(CHECK) $(S3_TESTS) $(ARGS)

test-shards: $(READY)  ## Ranks in two network namespaces, joined by SSH and MPI, as root.
	@$(WITH_TOOLS) deploy/install-tools.sh sshd ip
	$(CHECK) tests/server/deployments/test_shard_hosts.py $(ARGS)

test-alerts: $(READY)  ## The alert rules and the dashboard, on promtool and a real Prometheus.
	@$(WITH_TOOLS) deploy/install-tools.sh promtool prometheus
	$(CHECK) tests/deploy/test_prometheus.py $(ARGS)

image:  ## Build the image with buildah and no registry, as root. TARGET=cuda for the other one.
	@$(WITH_TOOLS) deploy/install-tools.sh buildah debootstrap
	$(WITH_TOOLS) deploy/local-base.sh $(IMAGES)/root $(BUILDAH)
	$(BUILDAH) bud --isolation chroot --pull-never --format docker --file deploy/Dockerfile \
		--build-arg BASE=localhost/base --target $(TARGET) --tag localhost/duolane:$(TARGET) .

# The server listens on every address, as in a pod, so it gets a network with only loopback.
test-image: $(READY) $(if $(BUILT),,image)  ## Build it, unless BUILT=1, and serve in it.
	@$(WITH_TOOLS) deploy/install-tools.sh helm weed ip
	$(BIN)/python -m tests.deploy.image
	$(WITH_TOOLS) BUILDAH="$(BUILDAH)" TESTED_IMAGE=localhost/duolane:$(TARGET) unshare --net \
		sh -c 'ip link set lo up && "$$@"' - $(BIN)/pytest -m slow tests/deploy/test_image.py $(ARGS)
