/** Call the service. It fails with the service's own words. XMLHttpRequest, since fetch reports no upload progress. */
export function call(method, path, { body, token, onProgress } = {}) {
  return new Promise((resolve, reject) => {
    const request = new XMLHttpRequest();
    request.open(method, path);
    request.responseType = "json";
    if (token) request.setRequestHeader("Authorization", `Bearer ${token}`);
    if (onProgress) request.upload.onprogress = (event) => onProgress(event.loaded / event.total);
    request.onerror = () => reject(new Error("The service cannot be reached."));
    request.onload = () =>
      request.status < 300
        ? resolve(request.response)
        : reject(new Error(request.response?.error ?? `The service answered ${request.status}.`));
    request.send(body);
  });
}
