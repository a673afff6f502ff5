# The browser in which the report is tested. `./bazelw test` makes this environment on first use.
channels:
  - conda-forge
dependencies:
  - alsa-lib=1.2
  - dbus=1
  - firefox=157
  - geckodriver=0.37
  - gtk3=3.24
