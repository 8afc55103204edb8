// Each of these modules takes charge of one part of the page when it is loaded.

import "./overview.js";
import "./images.js";
import "./monitor.js";
import "./versions.js";
import "./refit.js";
