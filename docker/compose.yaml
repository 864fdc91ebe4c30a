# In the clone's top folder: docker compose -f docker/compose.yaml run --rm train key=value...
name: blockdraft

x-shared: &shared
  # The tag is a digest of what the image installs, so a change to that brings a new build. A test keeps it so.
  image: blockdraft:f77cdea2
  pull_policy: never
  init: true
  stop_grace_period: 6m  # longer than the head waits for a job's checkpoint
  working_dir: ${PWD:-/workspace}
  volumes:
    - ..:/opt/blockdraft  # the code that runs
    - ..:${PWD:-/workspace}  # under the host's name for it, so that the paths that jobs print hold there too
    - ${OUTPUTS:-../outputs}:${PWD:-/workspace}/outputs
    - ${DATA:-../data}:${PWD:-/workspace}/data:ro
    - ${MOUNT:-/dev/null}:${MOUNT:-/run/unused}
    - secrets:/run/ray
    - cache:/cache

x-owner: &owner
  RUN_AS_OWNER_OF: /opt/blockdraft/docker/compose.yaml  # so that outputs, private ones too, are yours on the host

services:
  head:
    <<: *shared
    build: {context: .., dockerfile: docker/Dockerfile}
    command: [head]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}
    shm_size: ${SHM_GB:-24}gb  # above STORE_GB: SGLang and NCCL use shared memory too
    ulimits:
      memlock: -1  # for pinned memory and NCCL
      stack: 67108864
    # Nothing here may differ from job to job: Compose replaces a head whose settings have changed.
    environment:
      <<: *owner
      BLOCKDRAFT_OUTPUT_ROOT: ${PWD:-/workspace}
      STORE_GB: ${STORE_GB:-16}
      DASHBOARD_HOST: 0.0.0.0  # inside the container, so that the port below can be published
      RAY_JOB_STOP_WAIT_TIME_S: "300"
      RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S: "300"
    ports:
      - 127.0.0.1:8265:8265
    healthcheck:
      test: [CMD, /opt/blockdraft/docker/entry.sh, ready]
      interval: 10s
      timeout: 30s
      retries: 30

  train: &submitter
    <<: *shared
    entrypoint: [/opt/blockdraft/docker/entry.sh, submit, train]
    command: [experiment=demo, target.engine=sglang]
    network_mode: service:head
    depends_on:
      head: {condition: service_healthy}
    # Compose takes no pattern here. `run -e WANDB_…` passes on any other of W&B's.
    environment:
      <<: *owner
      BLOCKDRAFT_API_KEY:
      HF_TOKEN:
      WANDB_API_KEY:
      WANDB_BASE_URL:
      WANDB_DISABLE_GIT:
      WANDB_ENTITY:
      WANDB_ERROR_REPORTING:
      WANDB_FINISH_TIMEOUT:
      WANDB_HOST:
      WANDB_HTTP_TIMEOUT:
      WANDB_IGNORE_GLOBS:
      WANDB_INIT_TIMEOUT:
      WANDB_INSECURE_DISABLE_SSL:
      WANDB_JOB_TYPE:
      WANDB_MODE:
      WANDB_NAME:
      WANDB_NOTES:
      WANDB_ORGANIZATION:
      WANDB_PROJECT:
      WANDB_QUIET:
      WANDB_RESUME:
      WANDB_RUN_GROUP:
      WANDB_RUN_ID:
      WANDB_SILENT:
      WANDB_TAGS:
      WANDB_USERNAME:
      WANDB_USER_EMAIL:

  # Any other command: docker compose -f docker/compose.yaml run --rm job regenerate key=value...
  job:
    <<: *submitter
    profiles: [manual]
    entrypoint: [/opt/blockdraft/docker/entry.sh, submit]
    command: [bench]

volumes:
  cache:
  secrets:
    driver_opts: {type: tmpfs, device: tmpfs}
