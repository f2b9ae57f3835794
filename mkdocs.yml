# Read by Zensical.
site_name: expfam_jax
site_description: Exponential families, maximum entropy and kernels in JAX
use_directory_urls: false  # so that site/index.html works without a server

theme:
  font: false  # the default fonts come from another site
  features: [content.code.copy, navigation.footer, navigation.sections]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_", "^__(call|getitem|iter)__$"]
            heading_level: 3
            # Only what private bases add. The rest is shown once, under the public base.
            inherited_members: [counts, covariance, decision_function, estimate_log_partition, get_params, gibbs, glm,
                                kernel_params, log_partition, logits, marginals, mean, mode, ok, predict, probs,
                                proportions, quantile, rate_matrix, ratio, scale_matrix, scale_tril,
                                score, set_params, test, total]
            line_length: 88
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false  # many are private
            show_if_no_docstring: true
            show_attribute_values: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
            docstring_section_style: list

nav:
  - Start:
      - Overview: index.md
      - The mathematics: mathematics.md
      - Precision and failure: precision.md
  - Work with distributions:
      - Members and fitting: families.md
      - The catalogue: catalogue.md
      - Your own family: own-family.md
      - Tails, truncation and censoring: tails.md
      - Divergences: divergences.md
      - A density from its moments: densities.md
      - A smooth density from points: kernel-family.md
  - Weight a survey or a study:
      - Raking: raking.md
      - Tables with given margins: tables.md
      - Survey estimates: estimates.md
      - Replicate weights: replicates.md
      - Small areas and synthetic populations: areas.md
      - Balancing: balancing.md
      - Soft and inequality constraints: constraints.md
      - When it is infeasible: infeasible.md
      - Plots: plots.md
      - Coming from ebal or survey: switching.md
      - Maximum entropy inside JAX: maxent.md
  - Regress and classify:
      - Generalised linear models: glm.md
      - Formulas: formulas.md
      - Marginal effects: effects.md
      - Gaussian processes: gaussian-processes.md
      - Kernel regression and PCA: ridge-pca.md
      - Kernel classifiers: classifiers.md
  - Model clusters, sequences and networks:
      - Mixtures: mixtures.md
      - Chains, HMMs and CRFs: chains.md
      - Ising and Potts models: spins.md
      - Networks: networks.md
  - Do Bayesian inference:
      - Conjugate priors: conjugacy.md
      - Natural gradients: natural-gradient.md
      - Products, and NumPyro: products.md
  - Build and use kernels:
      - Kernels and Gram matrices: kernels.md
      - Feature maps and centring: features.md
      - Two-sample and independence tests: kernel-tests.md
  - Run it fast:
      - Speed: speed.md
      - Compilation and its cache: compilation.md
      - Many devices and large data: scale.md
      - GPU: gpu.md
  - Reference:
      - API reference: api/index.md
      - families: api/families.md
      - "families: the catalogue": api/catalogue.md
      - maxent: api/maxent.md
      - kernels: api/kernels.md
      - models: api/models.md
      - estimators: api/estimators.md
      - optimize: api/optimize.md
      - plot: api/plot.md
      - interop: api/interop.md
      - Accuracy: accuracy.md
      - Size limits: limits.md
      - Contributing: contributing.md
