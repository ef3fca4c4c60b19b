ARG BUILDER=docker.io/library/rust:1.95-bookworm

FROM ${BUILDER} AS build
ARG PROFILE=release
WORKDIR /src
COPY . .
# The programs are static, since the agent is copied into Redis images, whose C library may be glibc or musl.
RUN target=$(rustc --print host-tuple) && \
    RUSTFLAGS="-C target-feature=+crt-static -C strip=symbols" \
    cargo build --profile "$PROFILE" --locked --target "$target" --package rolecall --package rolecall-agent && \
    cp "target/$target/$PROFILE/rolecall" "target/$target/$PROFILE/rolecall-agent" /

FROM scratch
COPY --from=build /rolecall /rolecall-agent /usr/local/bin/
COPY LICENSE /
ENV PATH=/usr/local/bin
USER 65532:65532
ENTRYPOINT ["rolecall"]
