# Runs the tests, and on a tag publishes a release. It needs the variable IMAGE_REPOSITORY, as
# REGISTRY/PATH, and the secrets REGISTRY_USER and REGISTRY_PASSWORD.
name: CI

on:
  pull_request:
  push:
    branches: [main]
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    # Set-up needs Debian, and the lab makes namespaces and cgroups.
    container:
      image: rust:1.95-trixie
      options: --privileged --init --cgroupns=host
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - run: rustup component add clippy rustfmt
      - run: .ci/run

  release:
    if: github.ref_type == 'tag'
    needs: test
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    env:
      IMAGE: ${{ vars.IMAGE_REPOSITORY }}
    steps:
      - uses: actions/checkout@v4
        with: {persist-credentials: false}
      - name: Check that the tag is the chart's version
        run: |
          version=$(helm show chart deploy/chart | sed -n 's/^appVersion: "\?\([^"]*\)"\?/\1/p')
          test "v$version" = "$GITHUB_REF_NAME"
          echo "VERSION=$version" >>"$GITHUB_ENV"
      - name: Build the archives
        # Debian 12's C library is the oldest that they should run on.
        run: |
          docker run --rm --volume "$PWD:/src" --workdir /src rust:1.95-bookworm make dist
          sudo chown -R "$USER" target
      - name: Build the image
        run: docker build --file deploy/Containerfile --tag "$IMAGE:$VERSION" .
      - name: List the image's packages
        uses: anchore/sbom-action@v0
        with:
          image: ${{ env.IMAGE }}:${{ env.VERSION }}
          output-file: target/dist/image.spdx.json
          upload-artifact: false
          upload-release-assets: false
      - name: List the crates
        uses: anchore/sbom-action@v0
        with:
          file: Cargo.lock
          output-file: target/dist/crates.spdx.json
          upload-artifact: false
          upload-release-assets: false
      - name: Push the image
        env:
          REGISTRY_USER: ${{ secrets.REGISTRY_USER }}
          REGISTRY_PASSWORD: ${{ secrets.REGISTRY_PASSWORD }}
        run: |
          docker login "${IMAGE%%/*}" --username "$REGISTRY_USER" --password-stdin <<<"$REGISTRY_PASSWORD"
          docker push "$IMAGE:$VERSION"
      - name: Publish the chart, the archives and their checksums
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          sed -i "s|repository: localhost/ovnkube-rs|repository: $IMAGE|" deploy/chart/values.yaml
          helm package deploy/chart --destination target/dist
          (cd target/dist && sha256sum -- *.tar.gz *.zip *.tgz *.spdx.json >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --notes-file CHANGELOG.md target/dist/*
