# make install, make uninstall and make deb. docs/install.md describes the result.

.PHONY: install uninstall deb test-package

PREFIX ?= /usr/local
override PREFIX := $(abspath $(patsubst ~/%,$(HOME)/%,$(PREFIX)))
SYSCONFDIR ?= $(if $(filter /usr /usr/local,$(PREFIX)),,$(PREFIX))/etc
VERSION := $(shell sed -n 's/.*LORAD_VERSION "\(.*\)"/\1/p' daemon/base/release.h)
# Debian's zsh looks in one folder below /usr, and in another below /usr/local.
ZSH_FUNCTIONS := share/zsh/$(if $(filter /usr,$(PREFIX)),vendor-completions,site-functions)

# ---- Manual pages, from the tables that the programs parse their arguments with

MAN_PAGES := $(BUILD)/man/lorad.8 $(BUILD)/man/loractl.1

$(BUILD)/man/lorad.8.writer: $(call objects,daemon/app/options/man_page.c daemon/base/cli/man_page.c) $(LIBRARY)
	@$(LINK)
$(BUILD)/man/loractl.1.writer: $(call objects,tui/cli/man_page.c daemon/base/cli/man_page.c) \
	$(call parts,tui) $(LIBRARY)
	@$(LINK)
$(BUILD)/man/lorad.8: daemon/app/options/lorad.8.in
$(BUILD)/man/loractl.1: tui/cli/loractl.1.in
$(MAN_PAGES): %: %.writer
	@$< <$(filter %.in,$^) >$@

# So that `sudo make install` after `make` has nothing to build.
all plain-marked-programs: $(MAN_PAGES)

# ---- Installing

WORKER_PROGRAMS := $(BUILD)/lorad-cpu $(if $(NVCC),$(BUILD)/lorad-cuda)
MANUAL_FILES := README.md CHANGELOG.md CONTRIBUTING.md $(wildcard docs/*.md docs/api/*.md docs/images/*) \
	$(wildcard $(addprefix docs/deploy/,*.md Containerfile haproxy/* kubernetes/* monitoring/*))
DEMO_FILES := docs/demo/demo.py $(wildcard docs/demo/adapters/*/*)
INSTALL_TO = "$(DESTDIR)$(PREFIX)"
INSTALLED_SETTINGS = "$(DESTDIR)$(SYSCONFDIR)/default/lorad"
FILL_PATHS = sed -e 's|@PREFIX@|$(PREFIX)|g' -e 's|@SYSCONFDIR@|$(SYSCONFDIR)|g'
check_prefix = $(if $(word 2,$(PREFIX)),$(error PREFIX can't have a space in it))

install: $(PROGRAMS) $(WORKER_PROGRAMS) $(MAN_PAGES) ## install below PREFIX (/usr/local), within DESTDIR
	@$(check_prefix)
	@install -D -t $(INSTALL_TO)/bin $(BUILD)/lorad $(BUILD)/loractl
	@install -D -t $(INSTALL_TO)/libexec/lorad $(WORKER_PROGRAMS)
	@install -Dm644 -t $(INSTALL_TO)/share/man/man1 $(BUILD)/man/loractl.1
	@install -Dm644 -t $(INSTALL_TO)/share/man/man8 $(BUILD)/man/lorad.8
	@install -Dm644 docs/deploy/completion/lorad.bash $(INSTALL_TO)/share/bash-completion/completions/lorad
	@ln -sf lorad $(INSTALL_TO)/share/bash-completion/completions/loractl
	@install -Dm644 -t $(INSTALL_TO)/$(ZSH_FUNCTIONS) docs/deploy/completion/_lorad
	@for file in $(MANUAL_FILES); do install -Dm644 $$file $(INSTALL_TO)/share/doc/lorad/$$file || exit; done
	@for file in $(DEMO_FILES:docs/%=%); do install -Dm644 docs/$$file $(INSTALL_TO)/share/lorad/$$file || exit; done
	@install -Dm644 docs/deploy/systemd/sysusers.conf $(INSTALL_TO)/lib/sysusers.d/lorad.conf
	@$(FILL_PATHS) docs/deploy/systemd/lorad.service.in | \
		install -Dm644 /dev/stdin $(INSTALL_TO)/lib/systemd/system/lorad.service
	@test -e $(INSTALLED_SETTINGS) || $(FILL_PATHS) docs/deploy/systemd/environment.in | \
		install -Dm600 /dev/stdin $(INSTALLED_SETTINGS)
	@echo "Installed lorad $(VERSION) in $(DESTDIR)$(PREFIX), with $(notdir $(WORKER_PROGRAMS))"

uninstall: ## remove that again, but for settings that were changed
	@$(check_prefix)
	rm -rf $(addprefix $(INSTALL_TO)/,libexec/lorad share/lorad share/doc/lorad)
	rm -f $(addprefix $(INSTALL_TO)/,bin/lorad bin/loractl share/man/man1/loractl.1 share/man/man8/lorad.8 \
		share/bash-completion/completions/lorad share/bash-completion/completions/loractl \
		$(ZSH_FUNCTIONS)/_lorad lib/sysusers.d/lorad.conf lib/systemd/system/lorad.service)
	@if $(FILL_PATHS) docs/deploy/systemd/environment.in | cmp -s - $(INSTALLED_SETTINGS); then rm $(INSTALLED_SETTINGS); fi

# ---- Debian packages. They are compiled apart, with the distribution's hardening flags.

MAINTAINER ?= $(or $(shell git log -1 --format='%an <%ae>' 2>/dev/null),lorad maintainers <lorad@localhost>)
DEB := $(BUILD)/deb

deb: export MAINTAINER := $(MAINTAINER)
deb: $(BUILD)/installed/build ## build/lorad_*.deb, and lorad-cuda_*.deb where nvcc is found
	@.ci/install build-essential debhelper
	@rm -rf $(DEB)/source $(DEB)/lorad* $(BUILD)/lorad*.deb
	@mkdir -p $(DEB)/source && cp -r docs/deploy/debian $(DEB)/source/
	@cd $(DEB)/source/debian && for file in control changelog; do \
		VERSION=$(VERSION) DATE="$$(date -R)" perl -pe 's/@([A-Z]+)@/$$ENV{$$1}/g' $$file.in >$$file || exit; done
	cd $(DEB)/source && env -u MAKEFLAGS CHECKOUT="$(CURDIR)" OBJECTS=$(DEB)/build NVCC=$(NVCC) \
		DEB_BUILD_OPTIONS=noautodbgsym dpkg-buildpackage -b -uc $(if $(NVCC),-Ppkg.lorad.cuda)
	@mv $(DEB)/*.deb $(BUILD)/ && ls $(BUILD)/*.deb

test-package: $(PYTHON_READY) ## lintian on the packages; they and an installed clone serve the demo
	@.ci/install lintian git && $(MAKE) deb
	$(call pytest,$(BUILD),package,tests/deploy/test_package.py)
	$(call summary,package)
