# Debian's cron to compare imported jobs with, unpacked so that no daemon is installed; systemd-analyze.
apt-get update -qq
command -v systemd-analyze >/dev/null || apt-get install -y -qq --no-install-recommends systemd >/dev/null
export TINYFLOW_TEST_CRON=$scratch/cron
mkdir -p "$TINYFLOW_TEST_CRON"
(cd "$TINYFLOW_TEST_CRON" && apt-get download -qq cron && for deb in *.deb; do dpkg -x "$deb" .; done)
