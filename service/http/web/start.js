// A browser does not ask twice for a module that failed to arrive, so only a reload can mend that.

const RELOAD_MS = 3000;

import("./main.js").catch((error) => {
  if (!(error instanceof TypeError)) throw error;
  console.error(error);
  setTimeout(() => location.reload(), RELOAD_MS);
});
