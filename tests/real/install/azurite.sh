# Azurite, Microsoft's emulator of Azure Blob Storage. Later versions need Node.js 22.
npm install --prefix "$1" --silent --no-audit --no-fund --ignore-scripts azurite@3.35.0
